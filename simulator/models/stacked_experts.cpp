#include "simulator/models/stacked_experts.hpp"

#include <algorithm>
#include <utility>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// A chunk's products and their gradients are temporaries. Backward gathers the chunks' gradients, and joins them in
// a copy once the rows that it had saved are gone. The last two chunks stand for the temporaries of all.
Tensor weighted_sum_in_chunks(const Tensor& rows, const Tensor& weights, Count chunk) {
  const DType wide = promote(rows.dtype(), weights.dtype());
  const Shape result{rows.size(0), rows.size(2)};
  const Tensor parts = rows.detach();
  on_backward(parts, {rows}, {}, [](const Node& node, const Tensor&) { return like_inputs("cat", node); });
  const auto sum_chunk_at = [&](Count first) {
    const Count size = std::min(chunk, rows.size(0) - first);
    const Tensor earlier = empty("sum", result.with(0, first), rows.dtype());
    const Tensor product = empty("mul", rows.shape().with(0, size), wide);
    empty("sum", result.with(0, size), runtime().autocast ? DType::fp32 : wide);
  };
  const Count last = (ceil_div(rows.size(0), chunk) - 1) * chunk;
  sum_chunk_at(last - chunk);
  // A recomputation stops only at the last chunk.
  before_kernel({parts, weights}, {saved_if(weights.requires_grad(), parts), saved_if(rows.requires_grad(), weights)});
  sum_chunk_at(last);
  const Tensor pieces = empty("sum", result, rows.dtype());
  // Wider weights sum in fp32, and the gradient is cast back. Autocast casts the gradient of a whole chunk instead.
  const bool widens = wide != rows.dtype();
  const bool narrows = wide != DType::fp32 && runtime().autocast;
  const bool has_two = rows.requires_grad() && weights.requires_grad();
  const bool keeps_rows = runtime().saved_tensor_hooks == nullptr;  // A checkpoint frees them before the last cast.
  on_backward(
      pieces, {parts, weights}, {saved_if(weights.requires_grad(), parts), saved_if(rows.requires_grad(), weights)},
      [=, shape = rows.shape().with(0, chunk)](const Node& node, const Tensor&) {
        {
          const Tensor others = empty("mul", shape.with(0, node.output_shape[0] - shape[0]), node.output_dtype);
          const Tensor cast = widens || narrows ? empty("to", narrows ? shape : shape.without(1), wide) : Tensor();
          const Tensor second = has_two ? empty("mul", shape, wide) : Tensor();
          const Tensor first = empty("mul", shape, wide);
          if (widens && keeps_rows) empty("to", shape, node.output_dtype);
        }
        return like_inputs("mul", node);
      });
  return clone(pieces);
}

}  // namespace

// Registering a parametrization runs it once, to check the result (torch/nn/utils/parametrize.py,
// ParametrizationList.__init__).
WeightInUse::WeightInUse(const std::function<Tensor()>& base, const WeightAdapter* adapter) : make_(base) {
  if (adapter == nullptr || runtime().adapters_are_off) return;
  make_ = adapter->activate(base);
  make_();
}

const Tensor& WeightInUse::get() {
  if (!weight_ && make_) weight_ = make_();
  return weight_;
}

// `index_copy_` saves its source, although backward needs only the shape.
Tensor unsorted(const Tensor& copies, const Tensor& order) {
  Tensor y = empty_like("index_copy", copies);
  on_backward(y, {copies}, {order, copies},
              [](const Node&, const Tensor& grad) { return Gradients{empty_like("index_select", grad)}; });
  return y;
}

Tensor weighted_sum(const Tensor& copies, const Tensor& scores) {
  constexpr Bytes kChunkBytes = 256 * kMiB;
  const Tensor rows = reshape(copies, {scores.size(0), scores.size(1), copies.size(1)});
  const Tensor weights = unsqueeze(scores);
  const Bytes each = rows.size(1) * rows.size(2) * size_of(promote(rows.dtype(), weights.dtype()));
  const Count chunk = std::max<Count>(1, kChunkBytes / each);
  if (needs_grad({rows, weights}) && rows.size(0) > chunk) return weighted_sum_in_chunks(rows, weights, chunk);
  return to(reshape(sum(mul({rows, weights}), 1), {rows.size(0), rows.size(2)}), rows.dtype());
}

}  // namespace memplan
