#pragma once

#include <string>
#include <vector>

#include "planner/compare.hpp"

namespace memplan {

std::string options_as_text(const Comparison& comparison);
std::string options_as_csv(const Comparison& comparison);

}  // namespace memplan
