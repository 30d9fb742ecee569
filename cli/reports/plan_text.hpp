#pragma once

#include <string>
#include <vector>

#include "planner/plan.hpp"

namespace memplan {

std::string plans_as_text(const Planning& planning, const std::vector<std::string>& written);

// The versions that the plan pins, as in ` with transformers 4.57.1`; empty if it pins none.
std::string pins_in_words(const Plan& plan);
std::string changes_as_text(const Planning& planning);  // its first part

}  // namespace memplan
