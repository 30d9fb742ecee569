#pragma once

#include "model_specs/job/adapted_parameters.hpp"
#include "model_specs/job/scenario.hpp"

namespace memplan {

// Its errors name the trainer's key.
AdaptedParameters adapted_parameters_of(const Scenario& scenario);

// Adds the ways in which the newer releases of transformers, PEFT and accelerate refuse a job that older ones ran.
void add_version_hazards(Scenario& scenario);

}  // namespace memplan
