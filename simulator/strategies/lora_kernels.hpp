#pragma once

#include "model_specs/job/job.hpp"
#include "simulator/models/causal_lm.hpp"

namespace memplan {

// Hands each block whose projections all have adapters to the kernels that `lora` names.
void use_lora_kernels(CausalLm& model, const Lora& lora, bool drops);

}  // namespace memplan
