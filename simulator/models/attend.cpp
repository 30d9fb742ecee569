#include "simulator/models/attend.hpp"

#include <algorithm>
#include <utility>

#include "simulator/operators/attention.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/parallel.hpp"
#include "simulator/operators/sequence_parallel.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// Mirrors modeling_llama.py, repeat_kv.
void repeat_kv_heads(Heads& heads) {
  const Count times = heads.query.size(1) / heads.key.size(1);
  heads.key = repeat_heads(heads.key, times);
  heads.value = repeat_heads(heads.value, times);
}

Tensor with_sinks(const Tensor& scores, const Tensor& sinks) {
  return cat({scores, expand(reshape(sinks, {1, scores.size(1), 1, 1}), scores.shape().with(-1, 1))});
}

// Mirrors eager_attention_forward of modeling_llama.py, or with sinks that of modeling_gpt_oss.py.
Tensor attend_eagerly(Heads& heads, const AttentionCall& call, Tensor& weights) {
  repeat_kv_heads(heads);
  weights = mul_scalar(matmul({heads.query, transpose(heads.key, 2, 3)}));
  if (call.caps_scores) cap_softly(weights);
  if (call.mask) weights = add({weights, call.mask});
  Tensor logits;
  Tensor probabilities;
  if (call.softmax == SoftmaxKind::shifted) {  // modeling_mimo_v2_flash.py
    if (call.sinks) weights = with_sinks(weights, call.sinks);
    weights = sub({weights, pick(weights, 1)});
    probabilities = softmax(weights, weights.dtype());
    weights = to(slice(probabilities, -1, heads.key.size(2)), heads.value.dtype());
  } else if (call.softmax == SoftmaxKind::plain) {
    weights = softmax(weights, runtime().autocast ? DType::fp32 : weights.dtype());
  } else if (call.sinks) {
    logits = with_sinks(weights, call.sinks);
    logits = sub({logits, pick(logits, 1)});
    probabilities = softmax(logits, logits.dtype());
    weights = to(slice(probabilities, -1, weights.size(-1)), heads.value.dtype());
  } else {
    weights = to(softmax(weights, DType::fp32), heads.query.dtype());
  }
  weights = dropout(weights, call.dropout_rate);
  return contiguous(transpose(matmul({weights, heads.value}), 1, 2));
}

// Mirrors integrations/sdpa_attention.py, sdpa_attention_forward.
Tensor attend_with_sdpa(Heads& heads, const AttentionCall& call) {
  const Behaviour& behaviour = runtime().behaviour;
  const bool is_ascend = runtime().device.platform == Platform::ascend;
  const bool takes_grouped_heads = behaviour.sdpa_takes_grouped_heads && !(is_ascend && behaviour.ascend_repeats_heads);
  const bool is_too_wide = behaviour.sdpa_repeats_wide_heads && heads.key.size(-1) > kFlashLargestHead;
  if (call.mask || call.repeats_heads || !takes_grouped_heads || is_too_wide) repeat_kv_heads(heads);
  if (!behaviour.sdpa_takes_strided_heads && (call.mask || !behaviour.attends_inline)) {
    for (Tensor* states : {&heads.query, &heads.key, &heads.value}) *states = contiguous(*states);
  }
  Tensor mask = call.mask;
  if (is_ascend && behaviour.ascend_gets_boolean_masks && mask && is_float(mask.dtype())) {
    mask = empty_like("logical_not", empty_like("to", mask, DType::boolean));
  }
  return contiguous(transpose(sdpa(heads.query, heads.key, heads.value, mask, call.dropout_rate), 1, 2));
}

// Mirrors integrations/flash_attention.py, flash_attention_forward. With padding, the real tokens are gathered for the
// kernel, and its result is scattered back (modeling_flash_attention_utils.py, _flash_attention_forward).
Tensor attend_with_flash(Heads& heads, const AttentionCall& call) {
  if (runtime().behaviour.flash_repeats_heads) repeat_kv_heads(heads);
  if (heads.query.dtype() == DType::fp32) {
    const DType dtype = runtime().autocast.value_or(call.weights_dtype);
    for (Tensor* states : {&heads.query, &heads.key, &heads.value}) *states = to(*states, dtype);
  }
  const Heads states{transpose(heads.query, 1, 2), transpose(heads.key, 1, 2), transpose(heads.value, 1, 2)};
  const BatchShape& batch = call.batch;
  if (!call.mask) {
    return flash_attention(states.query, states.key, states.value, std::max(batch.samples, batch.joined),
                           call.dropout_rate, call.window);
  }

  const Count slots = batch.samples * batch.length;
  const Tensor indices = empty("nonzero", Shape{batch.real_tokens()}, DType::int64);
  const auto unpad = [&](const Tensor& x) { return gather_rows(reshape(x, {slots, x.size(2), x.size(3)}), indices); };
  const Tensor key = unpad(states.key);
  const Tensor value = unpad(states.value);
  const Tensor query = unpad(states.query);
  const Tensor output = flash_attention(query, key, value, batch.samples, call.dropout_rate, call.window);
  return reshape(scatter_rows(output, indices, slots), states.query.shape());
}

// Mirrors ms-swift's sequence_parallel/ulysses.py, DistributedAttention.forward, and ringmaster's strategies/usp.py.
Tensor attend_across_ranks(const Heads& heads, AttentionCall call, Tensor& weights) {
  const SequenceParallel split = std::exchange(call.batch.split, {});
  const auto traded = [&](const Tensor& states) { return to_own_heads(transpose(states, 1, 2), split); };
  Heads own{traded(heads.query)};
  {
    const bool stacks = split.stacks_states && split.head_ranks > 1;
    const Heads stacked = stacks ? Heads{{}, clone(heads.key), clone(heads.value)} : heads;
    own.key = traded(stacked.key);
    own.value = traded(stacked.value);
  }
  if (split.ring_ranks > 1) {
    const DType dtype = runtime().autocast.value_or(own.value.dtype());
    return to_own_tokens(ring_attention(to(own.query, dtype), to(own.key, dtype), to(own.value, dtype), split), split);
  }
  call.batch.length *= split.head_ranks;
  call.batch.padding *= split.head_ranks;
  Heads variables{transpose(own.query, 1, 2), transpose(own.key, 1, 2), transpose(own.value, 1, 2)};
  const Tensor output = attend(variables, call, weights);
  variables = {};
  return to_own_tokens(output, split);
}

}  // namespace

Attention kernel_for(const AttentionSpec& spec, Attention kind) {
  return kind == Attention::flash && spec.sharing && spec.head_dim > kFlashLargestHead ? Attention::sdpa : kind;
}

AttentionCall call_for(const ModelSpec& model, const AttentionSpec& spec, Attention kind, const LayerInputs& inputs) {
  return {.kind = kind,
          .batch = inputs.batch,
          .mask = inputs.mask,
          .window = spec.window,
          .dropout_rate = runtime().training ? spec.dropout : 0,
          .weights_dtype = model.dtype,
          .softmax = spec.softmax,
          .caps_scores = spec.caps_scores,
          .repeats_heads = model.uses_remote_code,
          .engine = model.fused.is_megatrons ? &model : nullptr};
}

Tensor joined_heads(const Tensor& output) {
  return contiguous(reshape(output, {output.size(0), output.size(1), output.size(2) * output.size(3)}));
}

Tensor attend(Heads& heads, const AttentionCall& call, Tensor& weights) {
  if (call.batch.split.ranks() > 1) return attend_across_ranks(heads, call, weights);
  if (const ModelSpec* spec = call.engine) {
    return engine_attention(transpose(heads.query, 1, 2), transpose(heads.key, 1, 2), transpose(heads.value, 1, 2),
                            spec->share.context, spec->fused, call.window, std::max<Count>(call.batch.joined, 1));
  }
  if (call.kind == Attention::eager) return attend_eagerly(heads, call, weights);
  return call.kind == Attention::sdpa ? attend_with_sdpa(heads, call) : attend_with_flash(heads, call);
}

void update_cache(Heads& heads, const LayerInputs& inputs, bool copies) {
  if (!inputs.caches()) return;
  if (copies) {
    const auto copy = [](const Tensor& states, DType dtype) { return pad(to(states, dtype), 2, states.size(2)); };
    const DType empty_values = (runtime().behaviour.cache_widens_values ? heads.key : heads.value).dtype();
    heads = {heads.query, copy(heads.key, heads.key.dtype()),
             copy(heads.value, promote(empty_values, heads.value.dtype()))};
  }
  inputs.collected->kv_cache.insert(inputs.collected->kv_cache.end(), {heads.key, heads.value});
}

}  // namespace memplan
