#pragma once

#include <vector>

#include "model_specs/job/scenario.hpp"

namespace memplan {

// Those that its trainer knows of, and those of the kernels and engines. None needs a simulation.
std::vector<Hazard> hazards_of(const Scenario& scenario);

// The elements of the largest flat tensor that ZeRO hands to an optimizer on the device; 0 if there is none.
Count largest_partition(const Scenario& scenario);

inline constexpr Count kMost32BitElements = (Count{1} << 31) - 1;

// Kernels that index it in 32 bits crash, or silently skip updates.
bool overflows_partition(const Scenario& scenario);

bool misreads_position_ids(const Scenario& scenario);

}  // namespace memplan
