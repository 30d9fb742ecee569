#pragma once

#include "model_specs/job/sequence_parallel.hpp"
#include "simulator/tensors/tensor.hpp"

// Attention over a sequence of which each rank has a part. Tensors are [batch, length, heads, head_dim].

namespace memplan {

// Ulysses' all-to-all: from this rank's tokens to its heads, and back.
Tensor to_own_heads(const Tensor& states, const SequenceParallel& split);
Tensor to_own_tokens(const Tensor& states, const SequenceParallel& split);

// On the ring's last rank, whose queries meet the most keys.
Tensor ring_attention(const Tensor& query, const Tensor& key, const Tensor& value, const SequenceParallel& split);

}  // namespace memplan
