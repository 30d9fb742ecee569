#pragma once

#include "model_specs/job/job.hpp"
#include "simulator/models/causal_lm.hpp"

namespace memplan {

// LoRA on Megatron-Core's layers, whose own names the job's targets are. It mirrors mcore_bridge/tuners/lora.py,
// LoraParallelLinear. A chunk of a pipeline may have none of the targets.
void add_megatron_adapters(CausalLm& model, const Job& job);

}  // namespace memplan
