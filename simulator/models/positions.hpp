#pragma once

#include "simulator/models/batch.hpp"
#include "simulator/tensors/tensor.hpp"

// What a model works out once for a batch, and hands to every layer.

namespace memplan {

struct RotaryTables {
  Tensor cos;
  Tensor sin;
};

// Mirrors transformers' modeling_llama.py, LlamaRotaryEmbedding.forward.
RotaryTables rotary_tables(const BatchShape& batch, const Rotary& rotary, DType dtype);
// Picks the batch's rows from tables that older releases cache for the whole context.
RotaryTables look_up_rotary_tables(const BatchShape& batch, const Rotary& rotary, DType dtype);
Tensor rotated(const Tensor& states, const RotaryTables& tables);

// Replaces the query and the key, [batch, heads, length, head_dim], with their rotations (each family's
// apply_rotary_pos_emb).
void rotate(Tensor& query, Tensor& key, const RotaryTables& tables, const Rotary& rotary);

// Mirrors masking_utils.py, create_causal_mask and create_sliding_window_causal_mask. The result is empty where the
// kernel needs no mask. `window` is 0 for full attention, and `dtype` is that of the hidden states.
Tensor attention_mask(Attention attention, const BatchShape& batch, Count window, DType dtype, bool always = false);

}  // namespace memplan
