#pragma once

#include "planner/compare.hpp"

namespace memplan {

// Whether the estimate is within the deadline, if there is one.
bool is_in_time(const Option& option, const Market& market);

// Sorts the options, and recommends one of those that are in time: the cheapest. Where none of those has a price, it is
// the one with the fewest devices under a deadline, and otherwise the one with the fewest device-hours.
void rank_options(Comparison& comparison);

}  // namespace memplan
