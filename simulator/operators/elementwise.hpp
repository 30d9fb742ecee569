#pragma once

#include "simulator/operators/operand.hpp"

namespace memplan {

Tensor add(Operands inputs);
Tensor add_in_place(const Tensor& sum, const Tensor& other);
Tensor mask_in_place(const Tensor& x);   // `masked_fill_`
Tensor scale_in_place(const Tensor& x);  // by a tensor with one element
Tensor sub(Operands inputs);
Tensor mul(Operands inputs);
Tensor linear_map(const char* op, Operand input);  // such as a masking: its backward needs neither input nor output
Tensor add_scalar(Operand input);
Tensor mul_scalar(Operand input);
Tensor neg(Operand input);
Tensor square(Operand input);
Tensor rsqrt(Operand input);
Tensor silu(Operand input);
Tensor gelu(Operand input);
Tensor quick_gelu(Operand input);
Tensor squared_relu(Operand input);
Tensor clamp(Operand input);
Tensor sigmoid(Operand input);
Tensor softplus(Operand input);
Tensor exp(Operand input);
void cap_softly(Tensor& x);          // divides, takes the tanh and multiplies, each time into the same variable
Tensor sum(Operand input, int dim);  // keeps the dimension
Tensor dropout(Operand input, double probability);

// Along the last dimension.
Tensor mean(Operand input);
Tensor pick(Operand input, Count count);  // `topk`, `max` or `gather`
Tensor layer_norm(Operand input, const Tensor& weight, const Tensor& bias);
Tensor logsumexp(Operand input);
Tensor gather(Operand input);  // one value of each row; unlike `pick`, it keeps its input for backward
Tensor log_softmax(Operand input);
Tensor autocast_log_softmax(Operand input);  // in fp32 if autocast is on
Tensor softmax(Operand input, DType dtype);
Tensor safe_softmax(Operand input);  // gives zeros for a row that is wholly masked

Tensor cross_entropy(Operand logits, const Tensor& labels);

}  // namespace memplan
