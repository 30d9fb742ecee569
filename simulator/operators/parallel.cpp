#include "simulator/operators/parallel.hpp"

#include "simulator/operators/aclnn.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

using Cut = ParallelLinear::Cut;

Shape whole_sequence(const Shape& part, Count sequence) { return part.with(-2, part[-2] * sequence); }

Tensor gathered_sequence(const Tensor& part, Count sequence) {
  if (sequence == 1) return part;
  Tensor whole = empty("all_gather", whole_sequence(part.shape(), sequence), part.dtype());
  exchange_among(sequence, whole.bytes());
  return whole;
}

// Of a partial result: a reduce-scatter, or else an all-reduce in place.
Tensor summed(const Tensor& partial, const ParallelLinear& how) {
  exchange_among(how.ranks, partial.bytes() * (how.sequence > 1 ? 1 : 2));
  return how.sequence > 1
             ? empty("reduce_scatter", partial.shape().with(-2, partial.size(-2) / how.sequence), partial.dtype())
             : partial;
}

Tensor weight_gradient(const Node& node, const Matrices& matrices, DType dtype, bool adds_into_main) {
  const Shape& shape = node.inputs[1]->output_shape;
  if (!adds_into_main) return product("mm", shape, dtype, matrices, Makes::weight_gradient);
  spend_on(matrices, dtype);
  aclnn::run_product(matrices, Makes::weight_gradient, dtype);
  return without_data(shape, dtype);
}

}  // namespace

Tensor parallel_linear(Operand input, const Tensor& weight, const Tensor& bias, const ParallelLinear& how) {
  const Tensor given = input.take();
  const Tensor x = given.layout().is_contiguous() ? given : empty("contiguous", given.shape(), given.dtype());
  const bool by_columns = how.cut == Cut::columns;
  const Tensor whole = by_columns ? gathered_sequence(x, how.sequence) : x;
  const Shape shape = whole.shape().with(-1, weight.size(0));
  const Matrices matrices = of_linear(shape, x.size(-1));
  Tensor y = product("mm", shape, x.dtype(), matrices);
  if (!by_columns) y = summed(y, how);
  on_backward(y, {given, weight, bias}, {saved_if(weight.requires_grad(), x)},
              [how, matrices, by_columns](const Node& node, const Tensor& grad) {
                Gradients grads;
                const Tensor regathered =
                    by_columns ? (node.needs(1) ? gathered_sequence(node.saved[0], how.sequence) : Tensor())
                               : gathered_sequence(grad, how.sequence);
                Tensor partial;
                if (node.needs(0)) {
                  partial = product("mm", whole_sequence(node.inputs[0]->output_shape, by_columns ? how.sequence : 1),
                                    grad.dtype(), matrices, Makes::input_gradient);
                  grads[0] = by_columns ? summed(partial, how) : partial;
                }
                if (node.needs(1)) {
                  grads[1] = weight_gradient(node, matrices, grad.dtype(), how.adds_into_main_gradient);
                }
                if (node.needs(2)) grads[2] = empty("sum", Shape{grad.size(-1)}, grad.dtype());
                return grads;
              });
  return y;
}

Tensor exchanged(const char* op, Operand input, const Shape& shape, Count ranks) {
  Tensor x = input.take();
  if (ranks == 1) return x;
  Tensor y = empty(op, shape, x.dtype());
  const Bytes whole = std::max(x.bytes(), y.bytes());
  exchange_among(ranks, whole);
  on_backward(y, {x}, {}, [op, ranks, whole](const Node& node, const Tensor&) {
    exchange_among(ranks, whole);
    return like_inputs(op, node);
  });
  return y;
}

Tensor engine_attention(const Tensor& query, const Tensor& key, const Tensor& value, Count context,
                        const FusedKernels& kernels, Count window, Count joined) {
  constexpr const char* kOp = "fused_attention";
  const auto dense = [](const Tensor& x) {
    return x.layout().is_contiguous() ? x : empty("contiguous", x.shape(), x.dtype());
  };
  const bool swaps = context > 1 && kernels.context_swaps_heads;
  const Count length = ceil_div(query.size(1) * context, joined);
  const Count keys = window > 0 && window < length ? window - window * window / (2 * length) : ceil_div(length, 2);
  const Count rows = query.numel() / query.size(-1);
  const double flops = 2 * static_cast<double>(rows) * static_cast<double>(keys * (query.size(-1) + value.size(-1)));
  const std::array inputs = {dense(query), dense(key), dense(value)};
  const Bytes passed =
      swaps ? 2 * query.bytes() + key.bytes() + value.bytes() : context * (key.bytes() + value.bytes());

  // Ulysses attends over all positions with some of the heads, and saves that; the ring holds each rank's keys in turn.
  const auto swapped = [&](const Tensor& x) { return swaps ? empty_like("all_to_all", x) : x; };
  const std::array seen = {swapped(inputs[0]), swapped(inputs[1]), swapped(inputs[2])};
  const Count in_ring = context > 1 && !swaps ? key.numel() + value.numel() : 0;
  const Tensor ring = empty("ring", Shape{in_ring * context}, key.dtype());
  const Tensor attended = empty(kOp, query.shape().with(-1, value.size(-1)), query.dtype());
  const Tensor partial = empty(kOp, Shape{in_ring > 0 ? attended.numel() * context : 0}, query.dtype());
  const Count statistics = aclnn::is_in_use() ? aclnn::kAttentionStatistics : 1;
  const Tensor log_sum_exp = empty(kOp, query.shape().with(-1, statistics), DType::fp32);
  aclnn::run_attention(seen[0], seen[1], seen[2]);
  // FlashAttention, which cards before Hopper get, wants the batch first, so its result is copied back.
  const bool transposes = query.size(0) > 1 && runtime().device.compute_capability / 10 == 8;
  Tensor output = swaps || transposes ? empty_like(kOp, attended) : attended;
  runtime().spend(&Work::attention_flops, flops);
  exchange_among(context, passed);

  const bool repeats = kernels.recomputes_attention;
  on_backward(output, {query, key, value},
              {seen[0], seen[1], seen[2], saved_if(!repeats, attended), saved_if(!repeats, log_sum_exp)},
              [=, shape = attended.shape()](const Node& node, const Tensor& grad) {
                runtime().spend(&Work::attention_flops, flops * (repeats ? 3.5 : 2.5));
                exchange_among(context, passed * (swaps ? 1 : 2));
                const Tensor again = empty(kOp, repeats ? shape : Shape{0}, grad.dtype());
                const Tensor swapped_grad = empty("all_to_all", swaps ? shape : Shape{0}, grad.dtype());
                const Tensor ring_again = empty("ring", Shape{4 * in_ring}, grad.dtype());
                const Gradients grads = like_inputs("fused_attention_backward", node);
                if (aclnn::is_in_use()) {
                  aclnn::run_attention_backward(node.saved[0], node.saved[1], node.saved[2], grad);
                } else {
                  workspace("fused_attention_backward", node.saved[0].shape(), DType::fp32);
                }
                return swaps ? like_inputs("all_to_all", node) : grads;
              });
  return output;
}

Tensor grouped_parallel_linear(Operand rows, const Tensor& weights) {
  const Tensor x = rows.take();
  const Matrices matrices{ceil_div(x.size(0), weights.size(0)), x.size(-1), weights.size(1), weights.size(0)};
  Tensor y = product("grouped_mm", x.shape().with(-1, weights.size(1)), x.dtype(), matrices);
  on_backward(
      y, {x, weights}, {saved_if(weights.requires_grad(), x)}, [matrices](const Node& node, const Tensor& grad) {
        Gradients grads;
        if (node.needs(0)) {
          grads[0] = product("grouped_mm", node.inputs[0]->output_shape, grad.dtype(), matrices, Makes::input_gradient);
        }
        if (node.needs(1)) {
          grads[1] = weight_gradient(node, matrices, grad.dtype(), runtime().accumulates_in_products);
        }
        return grads;
      });
  return y;
}

}  // namespace memplan
