// The ways in which SparseMoe runs its experts without a grouped product.

#include <algorithm>
#include <optional>

#include "simulator/models/experts.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/bundle.hpp"
#include "simulator/tensors/loop.hpp"

namespace memplan {

// Outside training, transformers 4 sends every token through every stacked expert (modeling_gpt_oss.py,
// GptOssExperts.forward, and modeling_qwen3_vl_moe.py, Qwen3VLMoeTextExperts.forward).
Tensor SparseMoe::run_all_on_all(const Tensor& rows, const Tensor& first, const Tensor& second) const {
  const auto project = [](Tensor x, const Tensor& weights, const Tensor& biases) {
    const Tensor y = matmul({std::move(x), transpose(weights, 1, 2)});
    return biases ? empty_like("add", y, promote(y.dtype(), biases.dtype())) : y;
  };
  const Tensor copies = empty("repeat", {spec_.count, rows.size(0), rows.size(1)}, rows.dtype());
  const Tensor gate_up = project(copies, first, gate_up_bias_);
  Tensor activated = activate(gate_up);
  // GptOssExperts keeps both clamped halves and the gated one in variables.
  const Tensor halves = empty("clamp", {gate_up_bias_ ? 3 : 0, activated.numel()}, activated.dtype());
  Tensor results = project(std::move(activated), second, down_bias_);
  results = empty_like("mul", results);
  const Tensor total = reshape(sum(results, 0), rows.shape());  // in fp32 under autocast
  return spec_.casts_output ? to(total, rows.dtype()) : total;
}

// Mirrors transformers 4's modeling_deepseek_v2.py, DeepseekV2MoE.moe. Each expert takes a slice of the sorted copies.
Tensor SparseMoe::run_on_slices(const Tensor& rows, const Tensor& scores) const {
  const Tensor order = empty("argsort", Shape{scores.numel()}, DType::int64);
  const Tensor sorted = gather_rows(rows, order);
  std::vector<Tensor> outputs;
  Tensor joined;  // It has no data, and only leads the gradient to each output.
  for (Count i = 0; const GatedMlp* expert : modules_) {
    std::optional<Bundle> bundle;
    if (expert->copies() > 1) bundle.emplace(expert->copies());
    const Count count = ceil_div(std::max<Count>(scores.numel() - i, 1), spec_.count);
    const Tensor& output = outputs.emplace_back((*expert)(slice(sorted, 0, count), nullptr));
    const Tensor longer = without_data(sorted.shape(), output.dtype());
    on_backward(longer, {joined, output}, {}, [part = output.shape()](const Node&, const Tensor& grad) {
      return Gradients{grad, grad.alias(part)};
    });
    joined = longer;
    i += expert->copies();
  }
  const Tensor results = empty_like("cat", joined);
  pass_gradient(results, {joined});
  const Tensor restored = gather_rows(results, order);
  Tensor wide = to(reshape(restored, {rows.size(0), spec_.per_token, rows.size(1)}), scores.dtype());
  // With gradients, `mul_` keeps a copy of what it overwrites.
  if (needs_grad({scores})) wide = mul({wide, unsqueeze(scores)});
  wide = sum(wide, 1);
  return to(reshape(wide, rows.shape()), restored.dtype());
}

// The loop over the experts in Qwen2MoeExperts.forward, or in transformers 4.x in Qwen2MoeSparseMoeBlock.forward.
Tensor SparseMoe::run_in_turn(const Tensor& rows, const Tensor& scores, WeightInUse& first, WeightInUse& second) const {
  const bool sums_in_fp32 = !modules_.empty() && spec_.router == ExpertsSpec::Router::fp32_sigmoid;
  Tensor output = empty_like("zeros", rows, sums_in_fp32 ? scores.dtype() : rows.dtype());
  const Tensor one_hot = empty("one_hot", {scores.numel(), spec_.count}, DType::int64);
  const Tensor flat_scores = reshape(scores, {scores.numel(), 1});
  Tensor tokens;
  Tensor gate_up;
  Tensor weighted;
  const auto run = [&](Count count, const auto& expert) {
    const Tensor indices = empty("nonzero", Shape{count}, DType::int64);
    tokens = gather_rows(rows, indices);
    weighted = mul({expert(), gather_rows(flat_scores, indices)});
    output = add_to_rows(output, indices, to(weighted, output.dtype()));
  };
  for (Count i = 0; const GatedMlp* expert : modules_) {
    std::optional<Bundle> bundle;
    if (expert->copies() > 1) bundle.emplace(expert->copies());
    run(ceil_div(std::max<Count>(scores.numel() - i, 1), spec_.count), [&] { return (*expert)(tokens, nullptr); });
    if (bundle) tokens = weighted = {};  // The next expert would replace them, so they do not add up.
    i += expert->copies();
  }
  const auto project = [&](const Tensor& x, const Tensor& weights, const Tensor& biases) {
    if (!is_older()) return linear(x, select(weights, 0), biases ? select(biases, 0) : Tensor());
    const Tensor one = empty("index", Shape{1}, DType::int64);
    const Tensor own = select(runtime().behaviour.experts_copy_weights ? gather_rows(weights, one) : weights, 0);
    Tensor y = matmul({x, transpose(own, 0, 1)});
    return biases ? add({std::move(y), select(biases, 0)}) : y;
  };
  for (WeightInUse* weight : {&first, &second}) weight->get();  // They are made once, and not for each expert.
  repeat(modules_.empty() ? spec_.count : 0, output, [&] {
    run(ceil_div(scores.numel(), spec_.count), [&] {
      gate_up = project(tokens, first.get(), gate_up_bias_);
      return project(activate(gate_up), second.get(), down_bias_);
    });
  });
  return to(output, rows.dtype());
}

}  // namespace memplan
