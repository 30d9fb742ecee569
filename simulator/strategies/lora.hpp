#pragma once

#include "model_specs/job/job.hpp"
#include "simulator/models/layers.hpp"

namespace memplan {

// Gives the layer an adapter, whose parameters have no data yet. The preference trainers turn dropout off.
// As a unit of FSDP 2, it is still an fp32 shard when PEFT casts the input to its dtype.
void add_lora(Linear& layer, const Lora& lora, bool drops, bool is_own_unit = false);

// With `keeps_hook`, `enable_input_require_grads` came first, and so acts on the base layer's own output.
void add_lora(Embedding& layer, const Lora& lora, bool keeps_hook);

}  // namespace memplan
