#pragma once

#include <string>
#include <vector>

#include "planner/compare.hpp"
#include "planner/diagnosis/diagnosis.hpp"
#include "planner/explore.hpp"
#include "simulator/analysis/report.hpp"

namespace memplan {

std::string report_as_json(const Report& report);
std::string exploration_as_json(const Exploration& found);
std::string plans_as_json(const Planning& planning, const Sources& sources);
std::string options_as_json(const Comparison& comparison);
std::string diagnosis_as_json(const Diagnosis& diagnosis);
std::string models_as_json(const std::vector<ModelSpec>& models);
std::string devices_as_json(const std::vector<Device>& devices);

}  // namespace memplan
