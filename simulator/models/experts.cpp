#include "simulator/models/experts.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <set>
#include <utility>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/fused.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/bundle.hpp"

namespace memplan {

using Router = ExpertsSpec::Router;

// The experts from `first` on that one module stands for. A power of two, so that pinned memory, which is rounded up
// to one, takes as much for the bundle as for its experts.
Count size_of_bundle(Count first, Count experts, const std::set<Count>& breaks) {
  constexpr Count kMostUnbundled = 16;
  constexpr Count kFewestBundles = 4;
  if (experts <= kMostUnbundled) return 1;
  const auto next_break = breaks.upper_bound(first);
  const Count end = next_break == breaks.end() ? experts : std::min(*next_break, experts);
  const Count most = std::min({end - first, experts / kFewestBundles, Bundle::kMostCopies});
  return static_cast<Count>(std::bit_floor(static_cast<std::uint64_t>(most)));
}

SparseMoe::SparseMoe(Module& parent, const std::string& name, const ModelSpec& model, const ExpertsSpec& spec)
    : FeedForward(parent, name), model_(model), spec_(spec) {}

SparseMoe::SparseMoe(Module& parent, const ModelSpec& model, const ExpertsSpec& spec)
    : SparseMoe(parent, model.names.mlp, model, spec) {
  is_leaf = true;
  const bool are_stacked = runtime().behaviour.experts != ExpertsAre::looped_over_modules;
  const bool router_is_last = spec_.comes_before_router && (are_stacked || spec_.router != Router::softmax);
  if (!router_is_last) add_router();
  add_experts();
  if (router_is_last) add_router();
  if (spec_.shared_width == 0) return;
  if (!spec_.is_gated) {
    shared_ = make<UngatedMlp>("shared_experts", model.hidden_size, spec_.shared_width);
    return;
  }
  shared_ = make<GatedMlp>(spec_.gates_shared ? "shared_expert" : "shared_experts", model.names, model.hidden_size,
                           spec_.shared_width, false,
                           gating_of(model, model.liger.mlp && (!are_stacked || model.liger.patches_built_model)));
  if (spec_.gates_shared) shared_gate_ = make<Linear>("shared_expert_gate", model.hidden_size, 1);
}

// In some releases the router is a linear layer, and LoRA on all linear layers then adapts it too.
void SparseMoe::add_router() {
  const bool are_stacked = runtime().behaviour.experts != ExpertsAre::looped_over_modules;
  const Behaviour& behaviour = runtime().behaviour;
  if (spec_.router == (are_stacked ? Router::fp32_linear : Router::softmax) && !behaviour.routers_are_never_linear) {
    router_ = linear_router_ = make<Linear>("gate", model_.hidden_size, spec_.count);
    return;
  }
  router_ = make<Module>(spec_.router == Router::biased ? "router" : "gate");
  const Parameter& weight = router_->add_parameter("weight", {spec_.count, model_.hidden_size});
  const bool computes_in_fp32 = spec_.router == Router::fp32_linear || spec_.router == Router::fp32_sigmoid;
  if (computes_in_fp32 && behaviour.routers_stay_in_fp32 && !model_.fused.is_megatrons) {
    weight.tensor.impl()->dtype = DType::fp32;
  }
  if (spec_.router == Router::biased) router_->add_parameter("bias", {spec_.count});
}

void SparseMoe::add_experts() {
  const Count hidden = model_.hidden_size;
  const bool has_biases = spec_.router == Router::biased;
  experts_ = make<Module>("experts");
  if (!model_.stacks_experts(runtime().behaviour.experts != ExpertsAre::looped_over_modules)) {
    for (Count i = 0; i < spec_.count; i += modules_.back()->copies()) {
      experts_->set_copies(size_of_bundle(i, spec_.count, model_.expert_breaks));
      modules_.push_back(experts_->make<GatedMlp>(std::to_string(i), model_.names, hidden, spec_.width, false,
                                                  gating_of(model_, model_.liger.mlp)));
    }
    experts_->set_copies(1);
    return;
  }
  const Count local = spec_.count / model_.share.experts;
  const Shape first{local, (spec_.is_gated ? 2 : 1) * spec_.width, hidden};
  gate_up_ = experts_->add_parameter(spec_.is_gated ? "gate_up_proj" : "up_proj", first).tensor;
  if (has_biases) gate_up_bias_ = experts_->add_parameter("gate_up_proj_bias", {spec_.count, 2 * spec_.width}).tensor;
  down_ = experts_->add_parameter("down_proj", {local, hidden, spec_.width}).tensor;
  if (has_biases) down_bias_ = experts_->add_parameter("down_proj_bias", {spec_.count, hidden}).tensor;
}

const Tensor& SparseMoe::tensor_of(Weight weight) const {
  if (weight == Weight::router) return router_->own_parameters().front()->tensor;
  return weight == Weight::gate_up ? gate_up_ : down_;
}

Shape SparseMoe::shape_of(Weight weight) const {
  const std::optional<QuantizedWeight>& packed = quantized_[static_cast<std::size_t>(weight)];
  return packed ? packed->shape : tensor_of(weight).shape();
}

// bitsandbytes' nn/parametrize.py, Bnb4bitParametrization, widens the whole stack for each pass.
WeightInUse SparseMoe::in_use(Weight weight) const {
  const std::optional<QuantizedWeight>& packed = quantized_[static_cast<std::size_t>(weight)];
  const WeightAdapter* adapter = adapters_[static_cast<std::size_t>(weight)];
  // Registering an adapter reads the weight, and the cache of parametrizations keeps that copy to the end of the pass.
  const Tensor cached = packed && adapter != nullptr && !runtime().adapters_are_off ? packed->dequantize() : Tensor();
  return {[this, weight, &packed, cached] { return packed ? packed->dequantize() : tensor_of(weight); }, adapter};
}

Tensor SparseMoe::operator()(const Tensor& x, Collected* collected) const {
  return call(x, [&](const Tensor& input) {
    const Tensor rows = reshape(input, {input.numel() / input.size(-1), input.size(-1)});
    const bool shares_first = shared_gate_ != nullptr && modules_.empty();
    Tensor shared = shares_first ? (*shared_)(rows, nullptr) : Tensor();
    Tensor logits;
    const Tensor scores = route(rows, logits);
    if (collected != nullptr && collected->keeps_router_logits) collected->router_logits.push_back(logits);
    Tensor output = experts_->call(rows, [&](const Tensor& routed) { return run_experts(routed, scores); });
    if (shared_ != nullptr && !shares_first) shared = (*shared_)(rows, nullptr);
    if (shared_gate_ != nullptr) shared = mul({sigmoid((*shared_gate_)(rows)), shared});
    if (shared) output = shares_first && !model_.vision ? add_in_place(output, shared) : add({output, shared});
    return reshape(output, input.shape());
  });
}

// Returns the weights of each token's experts (Qwen2MoeTopKRouter, DeepseekV3TopkRouter or GptOssTopKRouter).
Tensor SparseMoe::route(const Tensor& rows, Tensor& logits) const {
  WeightInUse weight = in_use(Weight::router);
  const Tensor& matrix = weight.get();
  if (spec_.router == Router::biased) {
    logits = linear(rows, matrix, router_->own_parameters().back()->tensor);
    return softmax(pick(logits, spec_.per_token), logits.dtype());
  }
  if (model_.fused.is_megatrons) {  // it widens the tokens for the product, and again in backward
    logits = empty("mm", rows.shape().with(-1, spec_.count), DType::fp32);
    empty_like("to", rows, DType::fp32);
    on_backward(logits, {rows, matrix}, {rows}, [](const Node& node, const Tensor&) {
      const Tensor wide = empty_like("to", node.saved[0], DType::fp32);
      return like_inputs("mm", node);
    });
    if (router_adapter) logits = add({logits, (*router_adapter)(rows)});
  } else if (spec_.router == Router::sigmoid) {
    logits = to(linear(to(rows, matrix.dtype()), matrix, {}), DType::fp32);
  } else if (spec_.router != Router::softmax) {
    const Tensor wide = to(rows, DType::fp32);
    logits = linear(wide, to(matrix, DType::fp32), {});
  } else {
    logits = linear_router_ != nullptr ? (*linear_router_)(rows) : linear(rows, matrix, {});
  }
  const bool takes_sigmoid = spec_.router == Router::fp32_sigmoid || spec_.router == Router::sigmoid;
  Tensor probabilities = takes_sigmoid ? sigmoid(logits) : softmax(logits, DType::fp32);
  const bool keeps_logits =
      spec_.router == Router::softmax && runtime().behaviour.routers_keep_logits && !model_.fused.is_megatrons;
  if (modules_.empty() && !keeps_logits) logits = probabilities;
  const Tensor scores = pick(std::move(probabilities), spec_.per_token);
  if (keeps_logits && spec_.casts_scores) return to(scores, logits.dtype());
  return spec_.router == Router::softmax && is_older() ? to(scores, rows.dtype()) : scores;
}

Tensor SparseMoe::run_experts(const Tensor& rows, const Tensor& scores) const {
  if (model_.fused.is_megatrons) return run_dispatched(rows, scores);
  if (model_.fused.experts) return run_permuted(rows, scores);
  WeightInUse down = in_use(Weight::down);  // PEFT's wrapper of it is the outer one.
  WeightInUse gate_up = in_use(Weight::gate_up);
  if (!modules_.empty() && spec_.router == Router::fp32_linear) return run_on_slices(rows, scores);
  if (modules_.empty() && is_older() && !runtime().training) return run_all_on_all(rows, gate_up.get(), down.get());
  if (modules_.empty() && model_.liger.mlp && !is_older() && router_ != nullptr) {
    return liger_experts(rows, gate_up.get(), down.get(), scores);
  }
  // To choose a kernel, 5.27 reads the first weight, and without gradients the second too (integrations/moe.py,
  // get_best_experts_implementation). 5.26, which needs no more than that, is taken to do the same.
  if (runtime().behaviour.experts_weigh_in_chunks && !needs_grad({rows, gate_up.get()})) down.get();
  return runtime().behaviour.experts == ExpertsAre::grouped ? run_grouped(rows, scores, gate_up, down)
                                                            : run_in_turn(rows, scores, gate_up, down);
}

// Mirrors integrations/moe.py, _default_apply_gate, or modeling_gpt_oss.py, GptOssExperts._apply_gate.
Tensor SparseMoe::activate(const Tensor& gate_up) const {
  if (!spec_.is_gated) return squared_relu(gate_up);
  if (spec_.router != Router::biased) {
    const std::vector<Tensor> halves = split(gate_up, -1, {spec_.width, spec_.width});
    return mul({silu(halves[0]), halves[1]});
  }
  const Tensor gate = clamp(slice(gate_up, -1, spec_.width));
  const Tensor up = clamp(slice(gate_up, -1, spec_.width));
  const Tensor gated = quick_gelu(gate);
  return mul({add_scalar(up), gated});
}

// Mirrors integrations/moe.py, grouped_mm_experts_forward. Each token is copied once for each of its experts, and the
// copies are sorted by expert.
Tensor SparseMoe::run_grouped(const Tensor& rows, const Tensor& scores, WeightInUse& first, WeightInUse& second) const {
  const auto indices = [&] { return empty("argsort", Shape{scores.numel()}, DType::int64); };
  const Behaviour& behaviour = runtime().behaviour;
  const Tensor copies = behaviour.experts_copy_tokens_twice ? gather_rows(rows, indices()) : rows;
  const Tensor order = indices();
  Tensor sorted = gather_rows(copies, order);
  Tensor bias = gate_up_bias_ ? gather_rows(gate_up_bias_, order) : Tensor();
  const Tensor down_bias = down_bias_ && !behaviour.experts_reuse_variables ? gather_rows(down_bias_, order) : Tensor();
  const auto project = [&](const Tensor& x, const Tensor& weights, const Tensor& bias) {
    Tensor y = grouped_linear(x, weights);
    if (!bias) return y;
    return behaviour.experts_add_bias_in_place ? add_in_place(y, bias) : add({std::move(y), bias});
  };
  const auto blank = [&](Tensor& x) { x = behaviour.experts_mask_projections ? linear_map("masked_fill", x) : x; };
  const bool reuses_variables = behaviour.experts_reuse_variables;
  if (behaviour.experts_mask_inputs) sorted = mask_in_place(sorted);
  Tensor gate_up = project(sorted, first.get(), bias);
  blank(gate_up);
  Tensor activated = activate(gate_up);
  if (reuses_variables) gate_up = {};
  if (reuses_variables && down_bias_) bias = gather_rows(down_bias_, order);
  Tensor projected = project(activated, second.get(), reuses_variables ? bias : down_bias);
  if (reuses_variables) activated = {};
  blank(projected);
  if (behaviour.experts_weigh_in_chunks) {
    projected = unsorted(projected, order);
    return to(weighted_sum(projected, scores), rows.dtype());
  }
  Tensor weighted = mul({projected, reshape(scores, {scores.numel(), 1})});
  if (!reuses_variables) projected = {};
  if (behaviour.experts_mask_outputs) weighted = mask_in_place(weighted);
  const Tensor restored = gather_rows(weighted, indices());
  if (reuses_variables) weighted = {};
  return to(reshape(sum(reshape(restored, {rows.size(0), spec_.per_token, rows.size(1)}), 1), rows.shape()),
            rows.dtype());
}

// The same with torch_npu's fused kernels, of which npu_moe_token_permute sorts the copies.
Tensor SparseMoe::run_permuted(const Tensor& rows, const Tensor& scores) const {
  const Tensor sorted = permute_tokens(rows, scores.numel());
  const Tensor activated = fused_swiglu(grouped_linear(sorted, gate_up_));
  return unpermute_tokens(grouped_linear(activated, down_), rows.size(0), scores);
}

// Megatron sends the tokens' copies to their experts' ranks and back, and applies the scores at the activation
// (megatron/core/transformer/moe/token_dispatcher.py, MoEAlltoAllTokenDispatcher and MoEAllGatherTokenDispatcher).
Tensor SparseMoe::run_dispatched(const Tensor& rows, const Tensor& scores) const {
  const ModelShare& share = model_.share;
  const Count group = share.experts * share.expert_tensor;
  const Count sent = scores.numel();
  const auto routed = static_cast<Count>(static_cast<double>(sent) * share.experts_load);
  const Count received = routed * share.expert_tensor;
  const auto with_rows = [&](Count count) { return rows.shape().with(0, count); };
  const bool sorts_by_expert = group > 1 && spec_.count > share.experts;

  Tensor x;
  if (model_.fused.gathers_all_tokens) {
    x = permute_tokens(exchanged("all_gather", rows, with_rows(rows.size(0) * group), group), received);
  } else {
    x = exchanged("all_to_all", permute_tokens(rows, sent), with_rows(routed), share.experts);
    x = exchanged("all_gather", std::move(x), with_rows(received), share.expert_tensor);
    if (sorts_by_expert) x = permute_tokens(std::move(x), received);
  }
  const Tensor arrived = x;
  x = gate_up_adapter ? (*gate_up_adapter)(x) : grouped_parallel_linear(x, gate_up_);
  const Tensor weights = permute_tokens(reshape(scores, {sent, 1}), received);
  if (model_.fused.swiglu) {
    x = fused_swiglu(std::move(x));
    x = add_in_place(x, weights);
  } else {
    x = to(mul({activate(x), weights}), rows.dtype());
  }
  Tensor results = down_adapter ? (*down_adapter)(std::exchange(x, {})) : grouped_parallel_linear(std::move(x), down_);
  if (model_.fused.runs_experts_in_turn) results = clone(results);  // joined from each expert's

  if (model_.fused.gathers_all_tokens) {
    return exchanged("reduce_scatter", unpermute_tokens(results, rows.size(0) * group, {}), rows.shape(), group);
  }
  x = exchanged("reduce_scatter", sorts_by_expert ? permute_tokens(results, received) : results, with_rows(routed),
                share.expert_tensor);
  return unpermute_tokens(exchanged("all_to_all", std::move(x), with_rows(sent), share.experts), rows.size(0), {});
}

}  // namespace memplan
