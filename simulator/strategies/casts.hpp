#pragma once

#include "model_specs/job/recipe.hpp"
#include "simulator/models/causal_lm.hpp"

namespace memplan {

// The parameters that a cast reaches, in the model's order. No cast reaches a quantized weight.
std::vector<Parameter*> parameters_of(Cast::Of part, const CausalLm& model);

}  // namespace memplan
