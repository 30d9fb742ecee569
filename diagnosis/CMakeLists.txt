file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(memplan_diagnosis STATIC ${sources})
target_link_libraries(memplan_diagnosis PUBLIC memplan_planner)
