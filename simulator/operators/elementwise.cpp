#include "simulator/operators/elementwise.hpp"

#include "simulator/operators/aclnn.hpp"
#include "simulator/operators/autocast.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

Tensor binary(const char* op, const Tensor& a, const Tensor& b) {
  const Layout layout = Layout::elementwise(a.layout(), b.layout());
  const DType dtype = promote(a.dtype(), b.dtype());
  return aclnn::is_in_use() ? aclnn::vector_result(op, layout.sizes, dtype, {&a, &b}) : empty(op, layout, dtype);
}

Tensor unary(const char* op, const Tensor& x) {
  return aclnn::is_in_use() ? aclnn::vector_result(op, x.shape(), x.dtype(), {&x}) : empty_like(op, x);
}

// grad * (c * saved ** p): the derivative of a power, which autograd spells out as three kernels.
Gradients power_backward(const Node& node, const Tensor& grad) {
  const Tensor power = unary("pow", node.saved[0]);
  const Tensor scaled = empty_like("mul", power);
  return {binary("mul", grad, scaled)};
}

// Its backward is one kernel, which reads either the input or the output.
Tensor pointwise(const char* op, const Tensor& x, bool saves_output) {
  Tensor y = unary(op, x);
  on_backward(y, {x}, {saves_output ? y : x},
              [op](const Node& node, const Tensor& grad) { return Gradients{binary(op, grad, node.saved[0])}; });
  return y;
}

void attach_softmax_backward(const Tensor& probabilities, const Tensor& x) {
  on_backward(probabilities, {x}, {probabilities}, [](const Node& node, const Tensor& grad) {
    Tensor result = empty("softmax_backward", grad.shape(), node.inputs[0]->output_dtype);
    if (!aclnn::is_in_use()) workspace("softmax_backward", grad.shape(), grad.dtype());  // grad times the output
    aclnn::run_softmax_backward(grad);
    return Gradients{result};
  });
}

bool softmax_kernel_widens(const Tensor& x) {
  return x.dtype() == DType::fp16 && runtime().device.platform == Platform::cuda;
}

}  // namespace

Tensor add(Operands inputs) {
  const Tensor a = inputs.left.take();
  const Tensor b = inputs.right.take();
  Tensor y = binary("add", a, b);
  pass_gradient(y, {a, b});
  return y;
}

Tensor mul(Operands inputs) {
  const Tensor a = inputs.left.take();
  const Tensor b = inputs.right.take();
  const Inputs saved = {saved_if(a.requires_grad(), b), saved_if(b.requires_grad(), a)};
  before_kernel({a, b}, saved);
  Tensor y = binary("mul", a, b);
  on_backward(y, {a, b}, saved, [](const Node& node, const Tensor& grad) {
    Gradients grads;
    if (node.needs(1)) grads[1] = binary("mul", grad, node.saved[1]);
    if (node.needs(0)) grads[0] = binary("mul", grad, node.saved[0]);
    return grads;
  });
  return y;
}

Tensor linear_map(const char* op, Operand input) {
  const Tensor x = input.take();
  Tensor y = unary(op, x);
  on_backward(y, {x}, {}, [op](const Node&, const Tensor& grad) { return Gradients{unary(op, grad)}; });
  return y;
}

Tensor add_scalar(Operand input) {
  const Tensor x = input.take();
  Tensor y = unary("add", x);
  pass_gradient(y, {x});
  return y;
}

Tensor mul_scalar(Operand input) { return linear_map("mul", input.take()); }

Tensor neg(Operand input) { return linear_map("neg", input.take()); }

Tensor square(Operand input) {
  const Tensor original = input.take();
  const Tensor x = autocast_up(original);
  Tensor y = unary("pow", x);
  on_backward(y, {x}, {x}, &power_backward);
  return y;
}

Tensor rsqrt(Operand input) {
  const Tensor original = input.take();
  const Tensor x = autocast_up(original);
  Tensor y = unary("rsqrt", x);
  on_backward(y, {x}, {y}, &power_backward);
  return y;
}

Tensor sub(Operands inputs) {
  const Tensor a = inputs.left.take();
  const Tensor b = inputs.right.take();
  Tensor y = binary("sub", a, b);
  on_backward(y, {a, b}, {}, [](const Node& node, const Tensor& grad) {
    return Gradients{node.needs(0) ? grad : Tensor(), node.needs(1) ? unary("neg", grad) : Tensor()};
  });
  return y;
}

Tensor add_in_place(const Tensor& sum, const Tensor& other) {
  Tensor y = sum.detach();
  pass_gradient(y, {sum, other});
  return y;
}

Tensor scale_in_place(const Tensor& x) {
  Tensor y = x.detach();
  spend_in_place(x.bytes());
  const Tensor scale = without_data({}, x.dtype());
  on_backward(y, {x}, {scale}, [](const Node&, const Tensor& grad) { return Gradients{unary("mul", grad)}; });
  return y;
}

Tensor mask_in_place(const Tensor& x) {
  Tensor y = x.detach();
  spend_in_place(x.bytes());
  on_backward(y, {x}, {}, [](const Node&, const Tensor& grad) { return Gradients{empty_like("masked_fill", grad)}; });
  return y;
}

Tensor silu(Operand input) { return pointwise("silu", input.take(), false); }
Tensor gelu(Operand input) { return pointwise("gelu", input.take(), false); }
Tensor squared_relu(Operand input) { return square(pointwise("relu", input.take(), true)); }
Tensor clamp(Operand input) { return pointwise("clamp", input.take(), false); }
Tensor sigmoid(Operand input) { return pointwise("sigmoid", input.take(), true); }
Tensor softplus(Operand input) { return pointwise("softplus", autocast_up(input.take()), false); }
Tensor exp(Operand input) { return pointwise("exp", autocast_up(input.take()), true); }

Tensor quick_gelu(Operand input) {
  const Tensor x = input.take();
  return mul({x, sigmoid(mul_scalar(x))});
}

void cap_softly(Tensor& x) {
  x = mul_scalar(x);
  x = pointwise("tanh", x, true);
  x = mul_scalar(x);
}

Tensor sum(Operand input, int dim) {
  const Tensor x = input.take();
  Tensor y = empty("sum", x.shape().with(dim, 1), runtime().autocast ? DType::fp32 : x.dtype());
  on_backward(y, {x}, {}, [](const Node& node, const Tensor& grad) {
    return Gradients{expand(grad, node.inputs[0]->output_shape)};
  });
  return y;
}

Tensor pick(Operand input, Count count) {
  const Tensor x = input.take();
  Tensor y = empty("gather", x.shape().with(-1, count), x.dtype());
  const Tensor indices = empty("gather", y.shape(), DType::int64);
  on_backward(y, {x}, {indices}, [](const Node& node, const Tensor& grad) {
    return Gradients{empty("gather_backward", node.inputs[0]->output_shape, grad.dtype())};
  });
  return y;
}

Tensor layer_norm(Operand input, const Tensor& weight, const Tensor& bias) {
  const Tensor original = input.take();
  const Tensor b = autocast_up(bias);
  const Tensor w = autocast_up(weight);
  const Tensor x = autocast_up(original);
  Tensor y = empty("layer_norm", x.shape(), x.dtype());
  const Tensor statistics = empty("layer_norm", x.shape().with(-1, 2), DType::fp32);
  on_backward(y, {x, w, b}, {x, w, b, statistics},
              [](const Node& node, const Tensor&) { return like_inputs("layer_norm_backward", node); });
  return y;
}

Tensor dropout(Operand input, double probability) {
  Tensor x = input.take();
  if (probability == 0 || !runtime().training) return x;
  Tensor y = empty_like("dropout", x);
  const bool packs_bits = aclnn::is_in_use();
  const Tensor mask = empty("dropout", Shape{packs_bits ? round_up(x.numel(), 128) / 8 : x.numel()}, DType::boolean);
  on_backward(y, {x}, {mask},
              [](const Node&, const Tensor& grad) { return Gradients{empty_like("dropout_backward", grad)}; });
  return y;
}

Tensor mean(Operand input) {
  const Tensor x = input.take();
  Tensor y = empty("mean", x.shape().with(-1, 1), x.dtype());
  on_backward(y, {x}, {}, [](const Node& node, const Tensor& grad) {
    return Gradients{empty("mean_backward", node.inputs[0]->output_shape, grad.dtype())};
  });
  return y;
}

Tensor softmax(Operand input, DType dtype) {
  const Tensor original = input.take();
  const Tensor x = softmax_kernel_widens(original) ? original : to(original, dtype);
  Tensor y = empty("softmax", x.shape(), dtype);
  aclnn::run_softmax(x);
  attach_softmax_backward(y, x);
  return y;
}

Tensor safe_softmax(Operand input) {
  const Tensor x = input.take();
  Tensor y = empty("softmax", x.shape(), x.dtype());
  aclnn::run_softmax(x);
  const Tensor masked = empty("isneginf", x.shape(), DType::boolean);
  const Tensor masked_rows = empty("all", x.shape().with(-1, 1), DType::boolean);
  attach_softmax_backward(y, x);
  return y;
}

Tensor logsumexp(Operand input) {
  const Tensor x = input.take();
  before_kernel({x}, {x});
  Tensor y = empty("logsumexp", x.shape().with(-1, 1), x.dtype());
  empty_like("sub", x);
  on_backward(y, {x}, {x, y}, [](const Node& node, const Tensor& grad) {
    const Tensor shifted = binary("sub", node.saved[0], node.saved[1]);
    const Tensor weights = empty_like("exp", shifted);
    return Gradients{binary("mul", weights, grad)};
  });
  return y;
}

Tensor gather(Operand input) {
  const Tensor x = input.take();
  Tensor y = empty("gather", x.shape().with(-1, 1), x.dtype());
  const Tensor labels = without_data(y.shape(), DType::int64);  // a view of the batch's
  on_backward(y, {x}, {labels, x}, [](const Node& node, const Tensor& grad) {
    return Gradients{empty("gather_backward", node.inputs[0]->output_shape, grad.dtype())};
  });
  return y;
}

Tensor log_softmax(Operand input) {
  const Tensor x = input.take();
  Tensor y = empty("log_softmax", x.shape(), x.dtype());
  if (!x.layout().is_contiguous()) workspace("log_softmax", x.shape(), x.dtype());
  aclnn::run_softmax(x);
  on_backward(y, {x}, {y}, [](const Node&, const Tensor& grad) {
    Tensor result = empty_like("log_softmax_backward", grad);
    aclnn::run_softmax_backward(grad);
    return Gradients{std::move(result)};
  });
  return y;
}

// CUDA's kernel widens fp16 as it reads it (aten/src/ATen/native/SoftMax.cpp, log_softmax).
Tensor autocast_log_softmax(Operand input) {
  const Tensor x = input.take();
  if (!runtime().autocast || !softmax_kernel_widens(x)) return log_softmax(autocast_up(x));
  Tensor y = empty("log_softmax", x.shape(), DType::fp32);
  if (!x.layout().is_contiguous()) workspace("log_softmax", x.shape(), x.dtype());
  on_backward(y, {x}, {y}, [](const Node& node, const Tensor&) { return like_inputs("log_softmax_backward", node); });
  return y;
}

Tensor cross_entropy(Operand logits, const Tensor& labels) {
  const Tensor x = logits.take();
  const Tensor log_probabilities = autocast_up(log_softmax(x));
  Tensor loss = empty("nll_loss", Shape{}, log_probabilities.dtype());
  on_backward(loss, {log_probabilities}, {log_probabilities, labels}, [](const Node& node, const Tensor&) {
    return Gradients{empty_like("nll_loss_backward", node.saved[0])};
  });
  return loss;
}

}  // namespace memplan
