#pragma once

#include <string>
#include <vector>

#include "planner/explore.hpp"

namespace memplan {

// `written` are the files of the `chosen` method's starter config, if they were asked for.
std::string exploration_as_text(const Exploration& found, const Reach* chosen, const std::vector<std::string>& written);

}  // namespace memplan
