#pragma once

#include <string>

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::llamafactory {

// The ways in which a job dies under LLaMA-Factory although its memory holds.
void add_hazards(const Sources& sources, Scenario& scenario);

void mend_hazard(const std::string& id, Sources& sources);

}  // namespace memplan::llamafactory
