#pragma once

#include <string>

#include "planner/compare.hpp"

namespace memplan {

// A page that says all that its reader needs, without the command that made it.
std::string options_as_html(const Comparison& comparison);

}  // namespace memplan
