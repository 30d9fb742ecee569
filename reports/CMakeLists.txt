file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(memplan_reports STATIC ${sources})
target_link_libraries(memplan_reports PUBLIC memplan_diagnosis)
