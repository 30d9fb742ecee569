#include "simulator/operators/state_space.hpp"

#include <array>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// `exp(segment_sum(x))`: how far each position's state has decayed at each later one. It takes [..., chunk].
Tensor decays_between(const Tensor& x) {
  const Tensor column = unsqueeze(x);
  Tensor sums = linear_map("masked_fill", expand(column, column.shape().with(-1, x.size(-1))));
  const Tensor masked = sums;
  sums = linear_map("cumsum", sums);
  sums = linear_map("masked_fill", sums);
  return exp(sums);
}

// Multiplies [chunks, heads, n, k] by [chunks, heads, k, m]. Older releases spell out every term and then add them up.
Tensor contract(const Tensor& a, const Tensor& b, std::vector<Tensor>* holder) {
  if (runtime().behaviour.mamba_products == MambaProducts::einsum) return matmul({a, b});
  const Tensor terms = mul({unsqueeze(a), reshape(b, {b.size(0), b.size(1), 1, b.size(2), b.size(3)})});
  if (holder != nullptr) holder->push_back(terms);
  return reshape(sum(terms, 3), a.shape().with(-1, b.size(-1)));
}

}  // namespace

Tensor chunk_scan(const ScanInputs& inputs, Count chunk, std::vector<Tensor>& variables) {
  const Count samples = inputs.states.size(0);
  const Count heads = inputs.states.size(2);
  const Count padded = round_up(inputs.states.size(1), chunk);
  const Count chunks = padded / chunk;
  const auto keep = [&](const Tensor& x) { return variables.emplace_back(x); };
  const bool holds_terms = runtime().behaviour.mamba_products == MambaProducts::held;
  const auto for_each_head = [&](const Tensor& x) {
    return repeat_interleave(to(x, DType::fp32), 2, heads / x.size(2));
  };
  // [chunks of all samples, heads, chunk, channels]
  const auto in_chunks = [&](const Tensor& x) {
    return transpose(reshape(pad(x, 1, padded), {samples * chunks, chunk, heads, x.size(3)}), 1, 2);
  };

  const Tensor steps = unsqueeze(to(clamp(softplus(inputs.steps)), DType::fp32));
  Tensor states = to(inputs.states, DType::fp32);
  Tensor write = for_each_head(inputs.write);
  Tensor read = for_each_head(inputs.read);
  const Tensor skipped = keep(mul({reshape(inputs.skip, {1, 1, heads, 1}), pad(states, 1, padded)}));
  states = mul({states, steps});
  {
    const std::array whole = {states, write, read};
    states = keep(in_chunks(states));
    write = keep(in_chunks(write));
    read = keep(in_chunks(read));
  }
  const Tensor rates = in_chunks(steps);

  const Tensor decays = keep(decays_between(reshape(rates, rates.shape().without(-1))));
  const Tensor overlaps = keep(contract(read, transpose(write, 2, 3), holds_terms ? &variables : nullptr));
  Tensor mixing = keep(mul({overlaps, decays}));
  if (runtime().behaviour.mamba_products != MambaProducts::einsum) {  // It sums over a dimension of one element.
    mixing = keep(reshape(sum(unsqueeze(mixing), -1), mixing.shape()));
  }
  const Tensor within = keep(contract(mixing, states, nullptr));

  const Tensor written = keep(mul({write, exp(rates)}));
  Tensor carried = contract(transpose(states, 2, 3), written, nullptr);
  const Shape of_chunks = carried.shape();
  const Count state_size = of_chunks[2] * of_chunks[3];
  carried = pad(reshape(carried, {samples, chunks, heads, state_size}), 1, chunks + 1);
  if (holds_terms) keep(carried);
  const Tensor across = without_data({samples, heads, chunks + 1, chunks + 1}, DType::fp32);
  on_backward(across, {rates}, {}, [](const Node& node, const Tensor&) { return like_inputs("cumsum", node); });
  carried = keep(contract(across, transpose(carried, 1, 2), nullptr));
  Tensor entering = reshape(slice(transpose(carried, 1, 2), 1, chunks), of_chunks);
  const Tensor read_out = contract(read, transpose(entering, 2, 3), holds_terms ? &variables : nullptr);
  entering = {};
  const Tensor between = keep(mul({holds_terms ? read_out : keep(read_out), exp(rates)}));

  Tensor output = reshape(transpose(add({within, between}), 1, 2), skipped.shape());
  output = add({output, skipped});
  return slice(output, 1, inputs.states.size(1));
}

Tensor fused_chunk_scan(const Tensor& projected, const Tensor& weights, const MambaSpec& spec) {
  constexpr const char* kOp = "mamba_scan";
  const Count width = spec.heads * spec.head_dim;
  const Count chunks = projected.size(0) * ceil_div(projected.size(1), spec.chunk);
  const Count mixed_width = width + 2 * spec.groups * spec.state;
  const Count states = chunks * width * spec.state;
  const Count overlaps = chunks * spec.groups * spec.chunk * spec.chunk;
  const Tensor mixed = empty(kOp, projected.shape().with(-1, mixed_width), projected.dtype());
  Tensor own_states = empty(kOp, Shape{states}, DType::fp32);
  const Tensor passed_states = empty(kOp, Shape{states}, projected.dtype());
  own_states = {};
  Tensor products = empty(kOp, Shape{overlaps}, DType::fp32);
  const Tensor scanned = empty(kOp, projected.shape().with(-1, width), projected.dtype());
  products = {};
  Tensor output = empty_like(kOp, scanned);
  // Backward makes the convolution and the chunks' states again, and has a gradient for each. It needs the most in
  // `_state_passing_bwd`, which narrows both the states and their gradient.
  on_backward(output, {projected, weights}, {projected, scanned}, [=](const Node& node, const Tensor& grad) {
    const Tensor again = empty(kOp, grad.shape().with(-1, 2 * mixed_width + 2 * width), grad.dtype());
    Gradients grads = like_inputs(kOp, node);
    const Tensor wide = empty(kOp, Shape{2 * states + overlaps}, DType::fp32);
    empty(kOp, Shape{2 * states}, grad.dtype());
    return grads;
  });
  return output;
}

}  // namespace memplan
