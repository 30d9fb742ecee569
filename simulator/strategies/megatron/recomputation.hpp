#pragma once

#include "model_specs/job/job.hpp"
#include "simulator/models/causal_lm.hpp"

namespace memplan {

// Narrows or regroups the checkpoints of a chunk that has one around each block. It mirrors
// megatron/core/transformer/transformer_block.py, TransformerBlock._checkpointed_forward.
void choose_recomputation(const CausalLm& chunk, const Job& job);

}  // namespace memplan
