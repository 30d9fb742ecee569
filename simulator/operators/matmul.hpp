#pragma once

#include "simulator/operators/operand.hpp"

namespace memplan {

// `count` products of [rows, inner] by [inner, columns]. Each of the two in their backward costs the same.
struct Matrices {
  Count rows = 0;
  Count inner = 0;
  Count columns = 0;
  Count count = 1;
};

// Those of a linear layer with this output, whose input has `in_features`.
inline Matrices of_linear(const Shape& output, Count in_features) {
  return {output.numel() / output[-1], in_features, output[-1]};
}

// Which of a linear layer's three products it is. On Ascend, each has a workspace of its own size.
enum class Makes { output, input_gradient, weight_gradient };

void spend_on(const Matrices& matrices, DType dtype);

// A thread's first call allocates a workspace that it keeps for good (ATen's cuda/CublasHandlePool.cpp).
void use_cublas();

// The result of a cuBLAS or aclnn call, outside autograd.
Tensor product(const char* op, const Shape& shape, DType dtype, const Matrices& matrices, Makes makes = Makes::output);

Tensor linear(Operand input, const Tensor& weight, const Tensor& bias);
Tensor matmul(Operands inputs);                                    // [..., n, k] by [..., k, m]
Tensor grouped_linear(const Tensor& rows, const Tensor& weights);  // by [experts, out, in]
Tensor batched_linear(const Tensor& rows, const Tensor& weights);  // `bmm` of [experts, rows, in] by the same
Tensor convolution(Operand input, const Tensor& weight, const Tensor& bias, const Shape& result);
Tensor embedding(const Tensor& ids, const Tensor& weight);

}  // namespace memplan
