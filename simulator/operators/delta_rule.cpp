#include "simulator/operators/delta_rule.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/loop.hpp"

namespace memplan {
namespace {

constexpr Count kChunk = 64;

Tensor unit_length(const Tensor& x) { return mul({x, rsqrt(add_scalar(sum(mul({x, x}), -1)))}); }

// Each row is worked out from a copy of itself and of the square above it, and backward needs both. The last row is
// the largest, and the only one that is run.
Tensor invert_triangle(Tensor matrix, Tensor& row, Tensor& square) {
  constexpr Count kLast = kChunk - 1;
  constexpr Count kEarlierCopies = (kLast - 1) * kLast * (kLast + 1) / 3;  // the sum of i + i * i below it
  const bool saves = runtime().saved_tensor_hooks == nullptr || runtime().in_backward;
  matrix = with_saved_bytes(matrix, saves ? matrix.bytes() / (kChunk * kChunk) * kEarlierCopies : 0);
  const Scoped every_row(runtime().scope.repeats, kLast);
  row = clone(slice(select(matrix, -2), -1, kLast));
  square = clone(slice(slice(matrix, -2, kLast), -1, kLast));
  Tensor sums = reshape(sum(mul({unsqueeze(row), square}), -2), row.shape());
  return assign(matrix, add({row, std::move(sums)}));
}

}  // namespace

Tensor delta_rule_in_pytorch(DeltaRuleInputs inputs) {
  Tensor& query = inputs.query;
  Tensor& key = inputs.key;
  Tensor& value = inputs.value;
  Tensor& decay = inputs.decay;
  Tensor& beta = inputs.beta;
  const DType dtype = query.dtype();
  const Count length = query.size(1);
  const Count chunks = ceil_div(length, kChunk);
  const auto in_chunks = [&](const Tensor& x) { return reshape(x, {x.size(0), x.size(1), chunks, kChunk, x.size(3)}); };
  const auto widened = [](const Tensor& x) { return to(contiguous(transpose(x, 1, 2)), DType::fp32); };

  query = unit_length(query);
  key = unit_length(key);
  inputs = {widened(query), widened(key), widened(value), widened(decay), widened(beta)};
  for (Tensor* x : {&query, &key, &value, &beta, &decay}) *x = pad(*x, 2, chunks * kChunk);
  query = in_chunks(mul_scalar(query));
  const Tensor value_beta = in_chunks(mul({value, unsqueeze(beta)}));
  const Tensor key_beta = in_chunks(mul({key, unsqueeze(beta)}));
  key = in_chunks(key);
  decay = linear_map("cumsum", in_chunks(unsqueeze(decay)));

  Tensor decay_mask = linear_map("tril", sub({decay, transpose(decay, -1, -2)}));
  decay_mask = exp(std::move(decay_mask));
  decay_mask = linear_map("tril", std::move(decay_mask));
  Tensor scores = neg(linear_map("masked_fill", mul({matmul({key_beta, transpose(key, -1, -2)}), decay_mask})));
  Tensor row;
  Tensor square;
  scores = invert_triangle(std::move(scores), row, square);
  scores = add_scalar(scores);
  value = matmul({scores, value_beta});
  const Tensor decayed_keys = matmul({scores, mul({key_beta, exp(decay)})});

  Tensor state = empty("zeros", {key.size(0), key.size(1), key.size(-1), value.size(-1)}, value.dtype());
  Tensor output = empty_like("zeros", value);
  Tensor recalled;  // The loop's variables outlast it.
  Tensor fresh;
  Tensor from_state;
  repeat(chunks, output, [&] {
    const Tensor q = select(query, 2);
    const Tensor k = select(key, 2);
    const Tensor v = select(value, 2);
    scores = mul({matmul({q, transpose(k, -1, -2)}), select(decay_mask, 2)});
    recalled = matmul({select(decayed_keys, 2), state});
    fresh = sub({v, recalled});
    from_state = matmul({mul({q, exp(select(decay, 2))}), state});
    output = assign(output, add({from_state, matmul({scores, fresh})}));
    const Tensor chunk_decay = select(decay, 2);
    Tensor faded = mul({state, exp(slice(chunk_decay, -2, 1))});
    state = add({std::move(faded), matmul({transpose(mul({k, exp(chunk_decay)}), -1, -2), fresh})});
  });
  state = {};
  output = reshape(output, {output.size(0), output.size(1), chunks * kChunk, output.size(-1)});
  return to(contiguous(transpose(slice(output, 2, length), 1, 2)), dtype);
}

Tensor fused_delta_rule(const DeltaRuleInputs& inputs) {
  constexpr const char* kOp = "chunk_gated_delta_rule";
  const Tensor gates = cat({inputs.decay, inputs.beta});  // they are small, and a node takes four inputs
  const std::array packed = {contiguous(inputs.query.detach()), contiguous(inputs.key.detach())};
  const Tensor v = contiguous(inputs.value.detach());
  const Tensor q = empty_like(kOp, packed[0]);
  const Tensor k = empty_like(kOp, packed[1]);
  const Tensor triangles = empty(kOp, k.shape().with(-1, kChunk), k.dtype());
  const Shape states{k.size(0), ceil_div(k.size(1), kChunk), k.size(2), k.size(3), v.size(3)};
  const std::array scratch = {empty_like(kOp, k), empty_like(kOp, v), empty(kOp, states, k.dtype()),
                              empty_like(kOp, v)};
  Tensor y = empty_like(kOp, v);
  on_backward(y, {inputs.query, inputs.key, inputs.value, gates}, {q, k, v, triangles, gates},
              [states](const Node& node, const Tensor& grad) {
                const auto like_key = [&] { return empty_like(kOp, node.saved[1]); };
                const auto like_value = [&] { return empty_like(kOp, node.saved[2]); };
                const auto chunk_states = [&] { return empty(kOp, states, grad.dtype()); };
                const Tensor packed_grad = contiguous(grad);
                Gradients grads;
                {
                  const std::array recomputed = {like_key(), like_value(), chunk_states(), like_value()};
                  grads[2] = like_value();
                  const Tensor states_grad = chunk_states();
                  grads[2] = like_value();
                  grads[0] = like_key();
                  grads[1] = like_key();
                  const std::array partial = {like_key(), like_key()};
                  grads[2] = like_value();
                }
                grads[0] = like_key();
                grads[1] = like_key();
                grads[3] = empty_like(kOp, node.saved[4]);
                return grads;
              });
  return y;
}

Tensor fused_gated_norm(const Tensor& input, const Tensor& gate, const Tensor& weight) {
  const Tensor x = contiguous(input);
  const Tensor z = contiguous(gate);
  Tensor y = empty_like("rms_norm_gated", x);
  const Tensor scales = empty("rms_norm_gated", x.shape().with(-1, 1), DType::fp32);
  on_backward(y, {x, z, weight}, {x, z, weight, scales},
              [](const Node& node, const Tensor&) { return like_inputs("rms_norm_gated_backward", node); });
  return y;
}

Tensor fused_causal_convolution(Operand input, const Tensor& weight) {
  constexpr const char* kOp = "causal_conv1d";
  const Tensor x = input.take();
  Tensor y = empty_like(kOp, x);
  on_backward(y, {x, weight}, {x, weight}, [](const Node& node, const Tensor& grad) {
    const Tensor before_activation = empty_like(kOp, grad);
    const Tensor sums = empty(kOp, {grad.size(0), ceil_div(grad.size(1), kChunk), node.saved[1].numel()}, DType::fp32);
    return like_inputs(kOp, node);
  });
  return y;
}

}  // namespace memplan
