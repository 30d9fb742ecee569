#include "simulator/operators/liger.hpp"

#include <bit>

#include "simulator/operators/aclnn.hpp"
#include "simulator/operators/autocast.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

constexpr Count kMostMultiprocessors = 148;  // each has a row of the weight's gradient

Tensor packed(const Tensor& tensor) { return contiguous(tensor.detach()); }

// Whether `addmm` adds a chunk's product to the head's gradient, which spares the product and its fp32 copy.
bool sums_in_place(DType gradient, DType logits) {
  const Behaviour& behaviour = runtime().behaviour;
  if (behaviour.liger_sums_in_place) return true;
  if (runtime().device.compute_capability < 80 || !is_16_bit(logits)) return false;
  return gradient == DType::fp32 ? behaviour.liger_sums_into_fp32
                                 : behaviour.liger_reuses_buffers && gradient == logits;
}

constexpr const char* kLigerLoss = "liger_linear_cross_entropy";

// A product of `rows` tokens with the head's weight or its gradient. Autocast keeps no cast of a view.
Tensor times_head(Count rows, const Tensor& weight, const Shape& result, DType dtype, Makes makes) {
  const Scoped no_grad(runtime().grad_enabled, false);
  const Tensor cast = to(weight.detach(), dtype);
  return product(kLigerLoss, result, dtype, {rows, weight.size(1), weight.size(0)}, makes);
}

// Mirrors ops/backends/_ascend/ops/fused_linear_cross_entropy.py, fused_linear_cross_entropy_backward. It makes the
// head's gradient even where the head is frozen.
Gradients ascend_liger_gradients(const Node& node, DType dtype) {
  constexpr Count kChunk = 4096;
  const Tensor& hidden = node.saved[0];
  const Tensor& weight = node.saved[1];
  const Count rows = hidden.numel() / weight.size(1);
  const Count chunk = node.saved[2] ? rows : std::min(rows, kChunk);
  const Tensor hidden_grad = empty(kLigerLoss, hidden.shape(), hidden.dtype());
  const Tensor weight_grad = empty_like(kLigerLoss, weight);
  Tensor logits = node.saved[2];
  Tensor part_of_gradient;
  for (Count first = 0; first < std::min(rows, 2 * chunk); first += chunk) {  // the later chunks repeat the second
    const Scoped stands_for(runtime().scope.repeats, first == 0 ? 1 : ceil_div(rows, chunk) - 1);
    if (!node.saved[2]) logits = times_head(chunk, weight, {chunk, weight.size(0)}, dtype, Makes::output);
    spend_in_place(logits.bytes());
    times_head(chunk, weight, {chunk, weight.size(1)}, dtype, Makes::input_gradient);
    const Matrices matrices{chunk, weight.size(1), weight.size(0)};
    if (dtype == weight.dtype() && dtype == hidden.dtype()) {
      spend_on(matrices, dtype);
      aclnn::run_product(matrices, Makes::weight_gradient, dtype);
    } else {
      part_of_gradient = product(kLigerLoss, weight.shape(), dtype, matrices, Makes::weight_gradient);
      part_of_gradient = to(part_of_gradient, weight.dtype());
    }
  }
  return {hidden_grad, node.needs(1) ? weight_grad : Tensor()};
}

// Mirrors the same file's fused_linear_cross_entropy_forward.
Tensor ascend_liger_loss(const Tensor& hidden, const Tensor& weight) {
  const Count rows = hidden.numel() / weight.size(1);
  const DType dtype = runtime().autocast.value_or(weight.dtype());
  const bool defers = runtime().behaviour.ascend_liger_defers_gradients;
  const Tensor hidden_grad = defers ? Tensor() : empty(kLigerLoss, hidden.shape(), hidden.dtype());
  Tensor weight_grad = !defers && weight.requires_grad() ? empty_like(kLigerLoss, weight) : Tensor();
  const Tensor logits = times_head(rows, weight, {rows, weight.size(0)}, dtype, Makes::output);
  spend_in_place(logits.bytes());
  Tensor loss = empty(kLigerLoss, Shape{}, DType::fp32);
  if (defers) {
    const Bytes most_saved = std::clamp(runtime().device.total / 8, kGiB, 4 * kGiB);  // _get_logits_save_limit_bytes
    on_backward(loss, {hidden, weight}, {hidden, weight, saved_if(logits.bytes() <= most_saved, logits)},
                [dtype](const Node& node, const Tensor&) { return ascend_liger_gradients(node, dtype); });
    return loss;
  }
  times_head(rows, weight, hidden.shape(), dtype, Makes::input_gradient);
  if (weight_grad) {
    weight_grad =
        product(kLigerLoss, weight.shape(), dtype, {rows, weight.size(1), weight.size(0)}, Makes::weight_gradient);
    weight_grad = to(weight_grad, weight.dtype());
  }
  on_backward(loss, {hidden, weight}, {hidden_grad, weight_grad}, [](const Node& node, const Tensor&) {
    return Gradients{node.saved[0], node.saved[1]};
  });
  return loss;
}

}  // namespace

Tensor liger_norm(Operand input, const Tensor& weight, const Tensor& bias, bool keeps_gradient) {
  constexpr const char* kOp = "liger_norm";
  const Tensor original = input.take();
  const Tensor x = packed(original);
  Tensor y = empty_like(kOp, x);
  const Tensor scales = empty(kOp, x.shape().with(-1, 1), DType::fp32);
  on_backward(y, {original, weight, bias}, {x, weight, scales}, [keeps_gradient](const Node& node, const Tensor& grad) {
    const Tensor rows = packed(grad);
    const Tensor partial_sums = empty(kOp, {kMostMultiprocessors, grad.size(-1)}, DType::fp32);
    if (!keeps_gradient) spend_in_place(rows.bytes());
    const Tensor result = keeps_gradient ? empty_like(kOp, rows) : rows;
    return Gradients{result.alias(result.shape()), empty_like(kOp, node.saved[1]),
                     node.needs(2) ? empty_like(kOp, node.saved[1]) : Tensor()};
  });
  return y;
}

Tensor liger_rotate(Operand states) {
  const auto by_length = [](const Tensor& x) {
    spend_in_place(x.bytes());
    return transpose(packed(transpose(x.detach(), 1, 2)), 1, 2);
  };
  const Tensor x = states.take();
  Tensor y = by_length(x);
  on_backward(y, {x}, {}, [by_length](const Node&, const Tensor& grad) { return Gradients{by_length(grad)}; });
  return y;
}

Tensor liger_silu_mul(Operands inputs) {
  const Tensor gate = inputs.left.take();
  const Tensor up = inputs.right.take();
  const Tensor a = packed(gate);
  const Tensor b = packed(up);
  Tensor y = empty_like("liger_swiglu", a);
  on_backward(y, {gate, up}, {a, b}, [](const Node& node, const Tensor& grad) {
    spend_in_place(2 * grad.bytes());
    return Gradients{node.saved[0].alias(grad.shape()), node.saved[1].alias(grad.shape())};
  });
  return y;
}

Tensor liger_cross_entropy(Operand logits) {
  const Tensor x = logits.take();
  spend_in_place(x.bytes());
  Tensor loss = empty("liger_cross_entropy", Shape{}, x.dtype());
  on_backward(loss, {x}, {x}, [](const Node& node, const Tensor&) { return Gradients{node.saved[0].detach()}; });
  return loss;
}

// Mirrors ops/fused_linear_cross_entropy.py, fused_linear_cross_entropy_forward.
Tensor liger_linear_cross_entropy(const Tensor& hidden, const Tensor& weight) {
  constexpr const char* kOp = kLigerLoss;
  if (aclnn::is_in_use() && runtime().behaviour.liger_has_ascend_loss) {
    return ascend_liger_loss(hidden, weight);
  }
  const Count vocabulary = weight.size(0);
  const Count width = weight.size(1);
  const Count rows = hidden.numel() / width;
  const auto chunk =
      static_cast<Count>(std::bit_ceil(static_cast<std::uint64_t>(ceil_div(rows, ceil_div(vocabulary, width)))));
  const DType dtype = runtime().autocast.value_or(weight.dtype());
  const Tensor hidden_grad = empty(kOp, hidden.shape(), hidden.dtype());
  const bool is_spared = runtime().behaviour.liger_spares_gradient && !runtime().grad_enabled;
  const Tensor weight_grad = weight.requires_grad() && !is_spared ? empty_like(kOp, weight) : Tensor();
  {
    const Scoped no_grad(runtime().grad_enabled, false);
    Tensor logits;
    for (Count first = 0; first < std::min(rows, 2 * chunk); first += chunk) {  // the later chunks repeat the second
      const Tensor part = hidden.alias(Shape{std::min(chunk, rows - first), width});
      const Scoped stands_for(runtime().scope.repeats, first == 0 ? 1 : ceil_div(rows, chunk) - 1);
      const Matrices matrices{part.size(0), width, vocabulary};
      const auto times = [&](const Tensor& /*cast_weight*/, const Shape& shape, Makes makes) {
        return product(kOp, shape, dtype, matrices, makes);
      };
      if (runtime().behaviour.liger_reuses_buffers) logits = {};
      // Autocast keeps no cast of a view.
      Tensor next_logits = times(to(weight, dtype), {part.size(0), vocabulary}, Makes::output);
      logits = std::move(next_logits);
      times(autocast_down(weight), part.shape(), Makes::input_gradient);
      spend_in_place(logits.bytes());
      if (!weight_grad) continue;
      if (sums_in_place(weight_grad.dtype(), dtype)) {
        spend_on(matrices, dtype);
      } else {
        to(product(kOp, weight.shape(), dtype, matrices, Makes::weight_gradient), DType::fp32);
      }
      spend_in_place(weight_grad.bytes());
    }
  }
  Tensor loss = empty(kOp, Shape{}, DType::fp32);
  on_backward(loss, {hidden, weight}, {hidden_grad, weight_grad}, [](const Node& node, const Tensor&) {
    return Gradients{node.saved[0], node.saved[1]};
  });
  return loss;
}

Tensor liger_experts(const Tensor& rows, const Tensor& gate_up, const Tensor& down, const Tensor& scores) {
  constexpr const char* kOp = "liger_experts";
  const auto routed = [count = scores.numel(), dtype = rows.dtype()](Count width) {
    return empty(kOp, {count, width}, dtype);
  };
  const Tensor before_activation = routed(gate_up.size(1));
  const std::array scratch = {routed(down.size(2)), routed(down.size(1))};
  const Matrices matrices{ceil_div(scores.numel(), down.size(0)), down.size(1), 3 * down.size(2), down.size(0)};
  spend_on(matrices, rows.dtype());
  Tensor y = empty_like(kOp, rows);
  on_backward(y, {rows, gate_up, down, scores}, {rows, gate_up, down, before_activation},
              [routed, matrices](const Node& node, const Tensor& grad) {
                spend_on(matrices, grad.dtype());  // for the input, and then for the weights
                spend_on(matrices, grad.dtype());
                const Count width = node.saved[2].size(2);
                const std::array scratch = {routed(2 * width), routed(width)};
                const Tensor of_down = empty_like(kOp, node.saved[2]);
                const Tensor of_copies = routed(grad.size(-1));
                return Gradients{empty_like(kOp, grad), empty_like(kOp, node.saved[1]), of_down, routed(1)};
              });
  return y;
}

}  // namespace memplan
