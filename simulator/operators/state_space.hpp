#pragma once

#include <vector>

#include "model_specs/families/blocks.hpp"
#include "simulator/tensors/tensor.hpp"

namespace memplan {

// Mamba 2's scan over chunks of tokens.

struct ScanInputs {
  Tensor states;  // [batch, length, heads, head_dim]
  Tensor steps;   // `dt`, [batch, length, heads]
  Tensor write;   // `B`, [batch, length, groups, state]
  Tensor read;    // `C`, the same
  Tensor skip;    // `D`, [heads]
};

// Mirrors transformers' modeling_nemotron_h.py, mamba2_chunk_scan. `variables` gets those that Python holds until the
// function that has this code returns.
Tensor chunk_scan(const ScanInputs& inputs, Count chunk, std::vector<Tensor>& variables);

// From the input's projection to the gated and normalized states, as mamba-ssm's ops/triton/ssd_combined.py,
// MambaSplitConv1dScanCombinedFn, has it. `weights` stands for the layer's small parameters.
Tensor fused_chunk_scan(const Tensor& projected, const Tensor& weights, const MambaSpec& spec);

}  // namespace memplan
