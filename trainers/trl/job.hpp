#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

// The keys of trl/trainer/model_config.py and of each command's config, with their defaults.
namespace memplan::trl {

// Gives the scenario its job, with the back end and the recipe.
void read_job(const Sources& sources, Scenario& scenario);

}  // namespace memplan::trl
