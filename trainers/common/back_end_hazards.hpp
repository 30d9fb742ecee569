#pragma once

#include <string>

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan {

// What stops a job under DDP, DeepSpeed or FSDP, whichever trainer starts it.
void add_back_end_hazards(const Sources& sources, bool layers_have_frozen_weights, Scenario& scenario);

void mend_back_end_hazard(const std::string& id, Sources& sources);

}  // namespace memplan
