#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::axolotl {

// Gives a scenario whose job and back end are read its recipe, and the model as Axolotl loads and patches it.
void apply_recipe(const Sources& sources, Scenario& scenario);

bool uses_cut_cross_entropy(const Sources& sources);

}  // namespace memplan::axolotl
