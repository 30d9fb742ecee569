#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::swift {

// Refuses a version or a value that is not modelled, before the job is read.
void refuse_inputs(const Sources& sources);

// Refuses settings that are modelled one by one, and that ms-swift, or memplan, does not take together.
void refuse_combinations(const Sources& sources, const Scenario& scenario);

}  // namespace memplan::swift
