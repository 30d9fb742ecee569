#include "simulator/operators/quantized.hpp"

#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

using Method = Quantization::Method;

constexpr Count kWeightsPerScale = 64;
constexpr Count kScalesPerScale = 256;

// The graph holds a view of the packed weight, so ZeRO-3 cannot free it.
Tensor linear_4bit(const Tensor& input, const QuantizedWeight& weight, const Tensor& bias) {
  const Tensor x = to(input, weight.format->compute_dtype);
  Tensor y;
  {
    const Scoped no_grad(runtime().grad_enabled, false);
    const Scoped plain(runtime().zero3_linear, false);
    const Tensor dense = to(weight.dequantize(), x.dtype());
    const bool holds_scales = weight.format->quantizes_scales && runtime().behaviour.bitsandbytes_holds_scales;
    const Tensor scales = empty("dequantize", {holds_scales ? 2 : 0, weight.scales()}, DType::fp32);
    y = linear(x, dense, bias ? to(bias, x.dtype()) : bias);
  }
  on_backward(y, {x}, {}, [&weight, view = weight.packed.detach()](const Node& node, const Tensor& grad) {
    const Tensor dense = to(weight.dequantize(), grad.dtype());
    return Gradients{
        product("mm", node.inputs[0]->output_shape, grad.dtype(), of_linear(grad.shape(), weight.shape[1]))};
  });
  return to(std::move(y), input.dtype());
}

// The graph holds the input. Columns of outliers, which depend on the data, are left out.
Tensor linear_8bit(const Tensor& x, const QuantizedWeight& weight) {
  constexpr const char* kOp = "int8_matmul";
  const Shape shape = x.shape().with(-1, weight.shape[0]);
  Tensor quantized;
  {
    const Tensor half = to(x.detach(), DType::fp16);
    quantized = empty(kOp, x.shape(), DType::int8);
    const Tensor magnitudes = empty_like("abs", half);
    empty_like("ge", half, DType::boolean);
  }
  Tensor y;
  {
    const Tensor sums = product(kOp, shape, DType::int32, of_linear(shape, x.size(-1)));
    y = to(empty(kOp, shape, DType::fp16), x.dtype());
  }
  on_backward(y, {x}, {}, [&weight, kept = x.detach()](const Node&, const Tensor& grad) {
    const Tensor rows = contiguous(grad);
    const Tensor dense = empty("dequantize", weight.shape, kept.dtype());
    return Gradients{product("mm", kept.shape(), kept.dtype(), of_linear(grad.shape(), kept.size(-1)))};
  });
  return y;
}

// Their training kernels widen the weight in forward and again in backward. AWQ's also saves its input, and copies the
// weight for each sample.
Tensor linear_from_checkpoint(const Tensor& input, const QuantizedWeight& weight) {
  const bool is_awq = weight.format->method == Method::awq;
  const Tensor x = to(input, is_awq ? DType::fp16 : runtime().autocast.value_or(input.dtype()));
  Tensor y;
  {
    const Tensor dense = weight.dequantize();
    const Tensor cast = to(dense, x.dtype());
    const Shape shape = x.shape().with(-1, weight.shape[0]);
    y = product("mm", shape, x.dtype(), of_linear(shape, x.size(-1)));
  }
  on_backward(y, {x}, {saved_if(is_awq, x)}, [&weight, is_awq](const Node& node, const Tensor& grad) {
    const Tensor dense = to(weight.dequantize(), grad.dtype());
    const Tensor copies = empty("repeat", {is_awq ? grad.size(0) : 0, dense.numel()}, dense.dtype());
    return Gradients{
        product("mm", node.inputs[0]->output_shape, grad.dtype(), of_linear(grad.shape(), weight.shape[1]))};
  });
  return to(std::move(y), input.dtype());
}

}  // namespace

Count QuantizedWeight::scales() const {
  if (format->method == Method::bnb4) return ceil_div(shape.numel(), kWeightsPerScale);
  return shape.numel() / shape[-1] * (format->group > 0 ? ceil_div(shape[-1], format->group) : 1);
}

Bytes QuantizedWeight::bytes_of_scales() const {
  if (format->quantizes_scales) return scales() + 4 * ceil_div(scales(), kScalesPerScale);
  if (format->is_bitsandbytes()) return 4 * scales();
  const Bytes group_indices = format->method == Method::gptq ? 4 * shape[1] : 0;
  return 2 * scales() + scales() * format->bits / 8 + group_indices;  // with the zero points
}

Tensor QuantizedWeight::dequantize() const {
  runtime().spend(&Work::dequantizations, 1);
  runtime().spend(&Work::dequantized_weights, shape.numel());
  if (format->method == Method::gptq && runtime().behaviour.gptq_unpacks_in_steps) {
    // A shift to int32, a cast to int8, a mask and a subtraction, each of which writes all weights and is read again.
    runtime().spend(&Work::memory_bytes, shape.numel() * 2 * (4 + 1 + 1 + 1));
  }
  const Tensor wide_scales = empty("dequantize", Shape{format->quantizes_scales ? scales() : 0}, DType::fp32);
  return empty("dequantize", shape, format->is_bitsandbytes() ? dtype : DType::fp16);
}

Tensor quantized_linear(Operand input, const QuantizedWeight& weight, const Tensor& bias) {
  const Tensor x = input.take();
  switch (weight.format->method) {
    case Method::bnb4: return linear_4bit(x, weight, bias);
    case Method::bnb8: return linear_8bit(x, weight);
    default: return linear_from_checkpoint(x, weight);
  }
}

}  // namespace memplan
