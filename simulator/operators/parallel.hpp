#pragma once

#include "model_specs/families/blocks.hpp"
#include "simulator/operators/operand.hpp"

namespace memplan {

// Megatron's operators, in which a group of ranks takes part. Tensors are [batch, length, width].

// A linear layer whose outputs (columns) or inputs (rows) are split among the tensor-parallel ranks. With the sequence
// split too, the first gathers it for the product, and again in backward, and the second scatters its result.
struct ParallelLinear {
  enum class Cut { columns, rows };

  Cut cut = Cut::columns;
  Count ranks = 1;
  Count sequence = 1;
  bool adds_into_main_gradient = false;  // and so makes no gradient of its own
};

Tensor parallel_linear(Operand input, const Tensor& weight, const Tensor& bias, const ParallelLinear& how);

// A collective among `ranks` that gives a tensor of `shape`, and its reverse in backward. Among one, the tensor itself.
Tensor exchanged(const char* op, Operand input, const Shape& shape, Count ranks);

// Transformer Engine's attention over [batch, length, heads, head_dim], where the length is this rank's part.
// A row has `joined` samples, which do not attend to each other.
Tensor engine_attention(const Tensor& query, const Tensor& key, const Tensor& value, Count context,
                        const FusedKernels& kernels, Count window, Count joined);

// Each local expert's product, by [experts, out, in].
Tensor grouped_parallel_linear(Operand rows, const Tensor& weights);

}  // namespace memplan
