#pragma once

#include <string>
#include <vector>

#include "simulator/analysis/report.hpp"

namespace memplan {

std::string report_as_text(const Report& report);
std::string findings_as_text(const Report& report);   // all but the line for the job
std::string answer_as_text(const Report& report);     // its first lines
std::string facts_as_text(const Report& report);      // and its last
std::string shortfall_as_text(const Report& report);  // only what it needs, and for what
std::string models_as_text(const std::vector<ModelSpec>& models);
std::string devices_as_text(const std::vector<Device>& devices);

}  // namespace memplan
