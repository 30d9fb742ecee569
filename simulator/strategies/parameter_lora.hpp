#pragma once

#include "model_specs/job/adapted_parameters.hpp"
#include "simulator/models/causal_lm.hpp"

namespace memplan {

// Adapts the routers and the stacked experts as PEFT's tuners/lora/layer.py, ParamWrapper, does.
void add_parameter_lora(CausalLm& model, const AdaptedParameters& adapted);

}  // namespace memplan
