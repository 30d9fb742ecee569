#pragma once

#include <string>

#include "planner/plan.hpp"

namespace memplan {

// What a shorter cutoff, or a further `--allow`, would give.
std::string trade_offs_as_text(const Planning& planning);

}  // namespace memplan
