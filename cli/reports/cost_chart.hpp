#pragma once

#include <string>

#include "planner/compare.hpp"

namespace memplan {

// A heading and an inline SVG of the options, by time and cost. Without prices, device-hours stand in for the cost.
// Empty if no option has a speed.
std::string cost_chart(const Comparison& comparison);

}  // namespace memplan
