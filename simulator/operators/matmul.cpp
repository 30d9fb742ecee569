#include "simulator/operators/matmul.hpp"

#include "simulator/operators/aclnn.hpp"
#include "simulator/operators/autocast.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

Shape as_rows(const Shape& shape) { return {shape.numel() / shape[-1], shape[-1]}; }

// For the input or the weight: the last dimension of either is the layer's `in_features`.
Tensor linear_gradient(const Node& node, std::size_t input, const Tensor& grad) {
  const Shape& shape = node.inputs[input]->output_shape;
  return product("mm", shape, grad.dtype(), of_linear(grad.shape(), shape[-1]),
                 input == 0 ? Makes::input_gradient : Makes::weight_gradient);
}

// DeepSpeed's replacement saves its input even for a frozen weight, and works out the input's gradient first.
Gradients zero3_linear_backward(const Node& node, const Tensor& grad) {
  Gradients grads;
  const Tensor rows = reshape(grad, as_rows(grad.shape()));
  if (node.needs(0)) grads[0] = linear_gradient(node, 0, grad);
  if (node.needs(1)) grads[1] = linear_gradient(node, 1, grad);
  if (node.needs(2)) grads[2] = empty("sum", Shape{grad.size(-1)}, grad.dtype());
  return grads;
}

// The weight is the last of the inputs, since its gradient passes through a transpose and arrives after the bias's.
template <bool has_bias>
Gradients linear_backward(const Node& node, const Tensor& grad) {
  Gradients grads;
  const Tensor rows = reshape(grad, as_rows(grad.shape()));
  // With a bias the product is `addmm`, whose backward takes its inputs the other way round from that of `mm`.
  for (const std::size_t input : has_bias ? std::array<std::size_t, 2>{0, 2} : std::array<std::size_t, 2>{2, 0}) {
    if (!node.needs(input)) continue;
    grads[input] = linear_gradient(node, input, grad);
    grads[input].impl()->is_view = true;  // of the two-dimensional product
  }
  if (node.needs(1)) grads[1] = empty("sum", Shape{grad.size(-1)}, grad.dtype());
  return grads;
}

Tensor batched_product(const Tensor& a, const Tensor& b, const Shape& result, const Matrices& matrices) {
  Tensor y = product("bmm", result, a.dtype(), matrices);
  on_backward(y, {a, b}, {saved_if(b.requires_grad(), a), saved_if(a.requires_grad(), b)},
              [matrices](const Node& node, const Tensor& grad) {
                Gradients grads;
                for (const std::size_t input : {1, 0}) {
                  if (node.needs(input)) {
                    grads[input] = product("bmm", node.inputs[input]->output_shape, grad.dtype(), matrices);
                  }
                }
                return grads;
              });
  return y;
}

}  // namespace

void spend_on(const Matrices& matrices, DType dtype) {
  const auto [rows, inner, columns, count] = matrices;
  const double flops = 2.0 * static_cast<double>(count * rows) * static_cast<double>(inner * columns);
  runtime().spend(dtype == DType::fp32 ? &Work::fp32_matmul_flops : &Work::matmul_flops, flops);
  runtime().spend(&Work::memory_bytes, count * (rows * inner + inner * columns + rows * columns) * size_of(dtype));
}

void use_cublas() {
  if (aclnn::is_in_use()) return;
  Runtime& state = runtime();
  Tensor& kept = state.in_backward ? state.backward_blas_workspace : state.blas_workspace;
  if (!kept) kept = workspace("cuBLAS", {state.device.blas_workspace()}, DType::boolean);
}

Tensor product(const char* op, const Shape& shape, DType dtype, const Matrices& matrices, Makes makes) {
  Runtime& state = runtime();
  Tensor result = empty(op, shape, dtype);
  spend_on(matrices, dtype);
  state.spend(state.traffic_of(result.bytes()), -result.bytes());  // both have counted its writing
  if (aclnn::is_in_use()) {
    aclnn::run_product(matrices, makes, dtype);
    return result;
  }
  use_cublas();
  return result;
}

Tensor linear(Operand input, const Tensor& weight, const Tensor& bias) {
  const Tensor original = input.take();
  const Tensor b = autocast_down(bias);
  const Tensor w = autocast_down(weight);
  const Tensor cast = autocast_down(original);
  const Tensor x = contiguous(cast);
  const Shape shape = x.shape().with(-1, w.size(0));
  const auto kernel = [&] { return product("mm", shape, x.dtype(), of_linear(shape, x.size(-1))); };
  if (runtime().zero3_linear) {
    Tensor y = kernel();
    on_backward(y, {x, w, b}, {x, w}, &zero3_linear_backward);
    return y;
  }
  const Tensor view = runtime().module_hooks != nullptr ? w.detach() : w;  // ZeRO-3 cannot free a view
  const Inputs saved = {saved_if(x.requires_grad(), view), saved_if(w.requires_grad(), x)};
  before_kernel({x, w, b}, saved);
  Tensor y = kernel();
  on_backward(y, {x, b, w}, saved, b ? &linear_backward<true> : &linear_backward<false>);
  return y;
}

Tensor matmul(Operands inputs) {
  const Tensor left = inputs.left.take();
  const Tensor right = inputs.right.take();
  const Tensor b = autocast_down(right);
  const Tensor a = autocast_down(left);
  const Count matrices = a.numel() / (a.size(-2) * a.size(-1));
  const Tensor a_stack = reshape(a, {matrices, a.size(-2), a.size(-1)});
  const Tensor b_stack = reshape(b, {matrices, b.size(-2), b.size(-1)});
  const Tensor stack = batched_product(a_stack, b_stack, a_stack.shape().with(-1, b.size(-1)),
                                       {a.size(-2), a.size(-1), b.size(-1), matrices});
  return reshape(stack, a.shape().with(-1, b.size(-1)));
}

// It is not on autocast's list, and what it saves of the weights is a view, which outlasts their release by ZeRO-3.
Tensor grouped_linear(const Tensor& rows, const Tensor& weights) {
  const Tensor x = to(rows, weights.dtype());
  const Tensor view = transpose(weights.detach(), 1, 2);
  view.impl()->is_of_weight = true;
  const Tensor offsets = without_data(Shape{weights.size(0)}, DType::int32);
  const Inputs saved = {saved_if(x.requires_grad(), view), offsets, saved_if(weights.requires_grad(), x)};
  before_kernel({x, weights}, saved);
  Tensor y = product("grouped_mm", x.shape().with(-1, weights.size(1)), x.dtype(),
                     {ceil_div(x.size(0), weights.size(0)), x.size(-1), weights.size(1), weights.size(0)});
  const Tensor no_bias;
  on_backward(y, {x, no_bias, weights}, saved, &linear_backward<false>);
  return y;
}

Tensor batched_linear(const Tensor& rows, const Tensor& weights) {
  const Tensor w = autocast_down(weights);
  const Tensor x = autocast_down(rows);
  const Matrices matrices{x.size(1), x.size(2), w.size(1), x.size(0)};
  return batched_product(x, w, x.shape().with(-1, w.size(1)), matrices);
}

Tensor convolution(Operand input, const Tensor& weight, const Tensor& bias, const Shape& result) {
  const Tensor original = input.take();
  const Tensor b = autocast_down(bias);
  const Tensor w = autocast_down(weight);
  const Tensor x = autocast_down(original);
  const auto packed = [](const Tensor& tensor) {
    return tensor.layout().is_contiguous() ? Tensor() : workspace("convolution", tensor.shape(), tensor.dtype());
  };
  const Tensor packed_input = packed(x);
  Tensor y = empty("convolution", result, x.dtype());
  on_backward(y, {x, w, b}, {x, w}, [packed](const Node& node, const Tensor& grad) {
    const std::array scratch = {packed(grad), packed(node.saved[0])};
    return like_inputs("convolution_backward", node);
  });
  return y;
}

Tensor embedding(const Tensor& ids, const Tensor& weight) {
  Shape shape = ids.shape();
  shape.push_back(weight.size(1));
  Tensor y = empty("embedding", shape, weight.dtype());
  on_backward(y, {weight}, {ids}, [](const Node& node, const Tensor& grad) {
    Tensor table = empty("embedding_backward", node.inputs[0]->output_shape, grad.dtype());
    aclnn::run_embedding_backward(grad, table.shape());
    return Gradients{std::move(table)};
  });
  return y;
}

}  // namespace memplan
