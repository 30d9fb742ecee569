#include "simulator/operators/solved_delta_rule.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/loop.hpp"

namespace memplan {
namespace {

// torch/csrc/autograd/FunctionsManual.cpp, linalg_solve_triangular_backward.
Tensor solve_triangular(const Tensor& system, const Tensor& values) {
  constexpr const char* kOp = "linalg_solve_triangular";
  Tensor solved = empty_like(kOp, values);
  const Tensor result = solved.detach();
  on_backward(solved, {system, values}, {system, result}, [](const Node& node, const Tensor& grad) {
    const Tensor of_values = empty_like(kOp, grad);
    const Tensor negated = empty_like("neg", empty_like("bmm", node.saved[0]));
    return Gradients{node.needs(0) ? empty_like("tril", negated) : Tensor(), node.needs(1) ? of_values : Tensor()};
  });
  return solved;
}

// `x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)`, which copies only to cast.
Tensor transposed_to(const Tensor& input, DType dtype) {
  Tensor x = transpose(input, 1, 2);
  if (x.dtype() == dtype) return x;
  Tensor y = empty("to", x.shape(), dtype);
  on_backward(y, {x}, {}, [](const Node& node, const Tensor&) { return like_inputs("to", node); });
  return y;
}

}  // namespace

Tensor solved_delta_rule(DeltaRuleInputs inputs) {
  constexpr Count kChunkLength = 64;
  Tensor& query = inputs.query;
  Tensor& key = inputs.key;
  Tensor& value = inputs.value;
  Tensor& decay = inputs.decay;
  Tensor& beta = inputs.beta;
  const DType dtype = query.dtype();
  const Count length = query.size(1);
  const Count chunks = ceil_div(length, kChunkLength);
  const auto in_chunks = [&](const Tensor& x) {
    return reshape(x, {x.size(0), x.size(1), chunks, kChunkLength, x.size(3)});
  };
  const auto widened = [](const Tensor& x) { return transposed_to(x, DType::fp32); };
  const auto padded = [&](const Tensor& x) { return pad(x, 2, chunks * kChunkLength); };

  for (Tensor* x : {&query, &key}) *x = repeat_interleave(*x, 2, value.size(2) / x->size(2));
  inputs = {widened(query), widened(key), widened(value), widened(decay), widened(beta)};
  for (Tensor* x : {&query, &key}) *x = mul({*x, rsqrt(add_scalar(sum(mul({*x, *x}), -1)))});
  query = mul_scalar(query);
  inputs = {padded(query), padded(key), padded(value), padded(decay), padded(beta)};
  const Tensor value_beta = in_chunks(mul({value, unsqueeze(beta)}));
  const Tensor key_beta = in_chunks(mul({key, unsqueeze(beta)}));
  query = in_chunks(query);
  key = in_chunks(key);
  decay = linear_map("cumsum", in_chunks(unsqueeze(decay)));

  Tensor pairwise = sub({decay, transpose(decay, -1, -2)});
  pairwise = linear_map("masked_fill", pairwise);
  pairwise = exp(pairwise);
  const Tensor system = mul({matmul({key_beta, transpose(key, -1, -2)}), pairwise});
  const Tensor scores = mul({matmul({query, transpose(key, -1, -2)}), pairwise});
  const Tensor decayed = mul({key_beta, exp(decay)});
  const Tensor new_values = solve_triangular(system, value_beta);
  const Tensor decayed_keys = solve_triangular(system, decayed);

  Tensor state = empty("zeros", {key.size(0), key.size(1), key.size(-1), value.size(-1)}, new_values.dtype());
  Tensor output = empty_like("zeros", new_values);
  query = mul({query, exp(decay)});
  key = mul({key, exp(decay)});
  const Tensor chunk_decay = exp(slice(decay, -2, 1));
  Tensor fresh;  // The loop's variables outlast it.
  Tensor from_state;
  repeat(chunks, output, [&] {
    fresh = sub({select(new_values, 2), matmul({select(decayed_keys, 2), state})});
    from_state = matmul({select(query, 2), state});
    output = assign(output, add({from_state, matmul({select(scores, 2), fresh})}));
    state = add({mul({state, select(chunk_decay, 2)}), matmul({transpose(select(key, 2), -1, -2), fresh})});
  });
  state = {};
  output = reshape(output, {output.size(0), output.size(1), chunks * kChunkLength, output.size(-1)});
  return transposed_to(slice(output, 2, length), dtype);
}

}  // namespace memplan
