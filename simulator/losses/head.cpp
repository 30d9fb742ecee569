#include "simulator/losses/head.hpp"

#include "simulator/losses/language_loss.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/fused.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// megatron/core/models/gpt/gpt_model.py, GPTModel._postprocess. Each token's loss keeps its own logits for backward.
Tensor megatron_loss(const CausalLm& model, const Batch& batch, const Tensor& hidden) {
  const auto loss_of = [&](const Tensor& x) {
    return parallel_cross_entropy((*model.lm_head)(x), model.spec().fused.loss);
  };
  const std::vector<Tensor> further =
      model.further_tokens ? (*model.further_tokens)(batch, hidden) : std::vector<Tensor>();
  Tensor loss = loss_of(hidden);
  for (const Tensor& x : further) loss = add({loss, loss_of(x)});
  return loss;
}

Tensor kept_states(const Batch& batch, const Tensor& hidden) {
  if (!batch.selects_states) return hidden;
  const Tensor kept = batch.shape.unlabelled > 0 ? slice(hidden, 1, batch.labels.size(1)) : hidden;
  return gather_rows(kept, empty("nonzero", Shape{hidden.size(0)}, DType::int64));
}

// Gives the loss, if one is wanted.
Tensor predict(const CausalLm& model, const Batch& batch, const Tensor& hidden, Tensor& logits) {
  const ModelSpec& spec = model.spec();
  const Behaviour& behaviour = runtime().behaviour;
  const bool skips_logits = runtime().training || (behaviour.evaluation_skips_logits && batch.wanted == Wanted::loss);
  if (batch.head || (spec.liger.loss && skips_logits)) {
    if (Hooks* hooks = runtime().module_hooks) hooks->before_borrowing(model);
    if (batch.head) return batch.head(model, batch, hidden);
    return liger_linear_cross_entropy(kept_states(batch, hidden), model.lm_head->weight());
  }
  if (spec.fused.is_megatrons) return megatron_loss(model, batch, hidden);
  const bool needs_last_alone =
      batch.wanted == Wanted::next_token && behaviour.prefill_keeps_last_logits && !spec.uses_remote_code;
  logits = (*model.lm_head)(needs_last_alone ? slice(hidden, 1, 1) : kept_states(batch, hidden));
  if (spec.head.caps_logits) cap_softly(logits);
  if (spec.head.scales_logits) logits = mul_scalar(logits);
  if (spec.head.widens_logits || (behaviour.model_upcasts_logits && !spec.uses_remote_code)) {
    logits = to(logits, DType::fp32);
  }
  if (batch.wanted == Wanted::logits || batch.wanted == Wanted::next_token) return {};
  return language_loss(spec, logits, batch.labels);
}

// What is left of the balancing loss in newer releases, which merely count the experts that were chosen.
Tensor summed_probabilities(const std::vector<Tensor>& router_logits) {
  Tensor total;
  for (const Tensor& logits : router_logits) {
    const Tensor probabilities = softmax(logits, runtime().autocast ? DType::fp32 : logits.dtype());
    const Tensor part = sum(mul_scalar(to(probabilities, DType::fp32)), 0);
    total = total ? add({total, part}) : part;
  }
  return total;
}

// transformers/models/mixtral/modeling_mixtral.py, load_balancing_loss_func.
// It spells out, for every token of every layer, which experts were chosen and whether the token is padding.
Tensor balancing_loss(const std::vector<Tensor>& router_logits, Count per_token) {
  if (runtime().behaviour.balances_layer_by_layer) return summed_probabilities(router_logits);
  const Tensor& first = router_logits.front();
  const Tensor logits = empty("cat", first.shape().with(0, first.size(0) * std::ssize(router_logits)), first.dtype());
  pass_gradient(logits, {first});
  const Tensor probabilities = softmax(logits, runtime().autocast ? DType::fp32 : logits.dtype());
  const Tensor chosen = empty("one_hot", {logits.size(0), per_token, logits.size(1)}, DType::int64);
  const Tensor is_token = empty_like("reshape", chosen);
  mul({to(chosen, DType::fp32), is_token});
  return sum(mul({probabilities, empty("reshape", logits.shape(), DType::int64)}), 0);
}

}  // namespace

ModelOutput run_with_head(const CausalLm& model, const Batch& batch, Collected& collected) {
  ModelOutput output;
  const Tensor result = model.call({}, [&](const Tensor&) {
    const Tensor hidden = model.hidden_states(batch, collected);
    if (!model.spec().share.has_head) return Tensor(hidden);
    if (batch.wanted == Wanted::values || batch.wants_hidden_states) collected.hidden_states.push_back(hidden);
    const Scoped scope(runtime().scope, {model.loss_scope->id(), Role::logits});
    const Tensor loss = predict(model, batch, hidden, output.logits);
    if (collected.router_logits.empty()) return loss ? loss : output.logits;
    const Tensor balance = balancing_loss(collected.router_logits, model.spec().experts()->per_token);
    return loss ? add({loss, balance}) : std::move(output.logits);
  });
  (batch.wanted == Wanted::loss || batch.wanted == Wanted::values ? output.loss : output.logits) = result;
  output.tower_outputs = std::move(collected.tower_outputs);
  output.kv_cache = std::move(collected.kv_cache);
  if (batch.wants_hidden_states) output.hidden_states = std::move(collected.hidden_states);
  return output;
}

}  // namespace memplan
