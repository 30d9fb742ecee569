#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::trl {

// Refuses a version, a kind of model or a value that is not modelled under TRL.
void refuse_inputs(const Sources& sources);

// Refuses settings that are modelled one by one, and that the stack, or memplan, does not take together.
void refuse_combinations(const Sources& sources, const Scenario& scenario);

}  // namespace memplan::trl
