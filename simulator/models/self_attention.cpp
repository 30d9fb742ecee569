#include "simulator/models/self_attention.hpp"

#include <algorithm>
#include <utility>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/fused.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

AttentionCall call_for(const ModelSpec& model, const AttentionSpec& spec, Attention kind, const LayerInputs& inputs) {
  return {.kind = kind,
          .batch = inputs.batch,
          .mask = inputs.mask,
          .window = spec.window,
          .dropout_rate = runtime().training ? spec.dropout : 0,
          .weights_dtype = model.dtype,
          .caps_scores = spec.caps_scores,
          .repeats_heads = model.uses_remote_code,
          .engine = model.fused.is_megatrons ? &model : nullptr};
}

// Latent attention's key, either concatenated or copied into an empty tensor in two steps.
Tensor joined_key(const Tensor& own, const Tensor& shared, bool copies_in) {
  if (!copies_in) return cat({own, shared});
  const Tensor key = empty("new_empty", own.shape().with(-1, own.size(-1) + shared.size(-1)), own.dtype());
  return assign(assign(key, own), shared);
}

// [batch, length, heads × head_dim]
Tensor joined_heads(const Tensor& output) {
  return contiguous(reshape(output, {output.size(0), output.size(1), output.size(2) * output.size(3)}));
}

}  // namespace

SelfAttention::SelfAttention(Module& parent, const ModelSpec& model, const AttentionSpec& spec, NormKind norm,
                             Attention kind)
    : TokenMixer(parent, model.names.attention), model_(model), spec_(spec), kind_(kind) {
  const Count width = spec.heads * spec.head_dim;
  const Count kv_width = spec.kv_heads * spec.head_dim;
  const auto add_output = [&] {
    o_proj_ = make<Linear>(model.names.output, width, model.hidden_size, spec.has_output_bias);
  };
  if (spec.has_sinks) add_parameter("sinks", {spec.heads});
  if (spec.projections == Projections::separate) {
    q_proj_ = make<Linear>("q_proj", model.hidden_size, spec.gates_output ? 2 * width : width, spec.has_qkv_bias);
    k_proj_ = make<Linear>("k_proj", model.hidden_size, kv_width, spec.has_qkv_bias);
    v_proj_ = make<Linear>("v_proj", model.hidden_size, kv_width, spec.has_qkv_bias);
  } else {
    if (!model.uses_remote_code) add_output();
    q_proj_ = make<Linear>(model.names.qkv, model.hidden_size, width + 2 * kv_width, spec.has_qkv_bias);
  }
  if (o_proj_ == nullptr) add_output();
  rotary_emb_ = make<Module>("rotary_emb");
  if (!spec.has_qk_norm) return;
  const LigerParts liger =
      !model.liger.patches_built_model || model.liger.patches_built_qk_norms ? model.liger : LigerParts();
  q_norm_ = make<Norm>("q_norm", spec.head_dim, norm, liger, model.fused.norms);
  k_norm_ = make<Norm>("k_norm", spec.head_dim, norm, liger, model.fused.norms);
}

// Mirrors LlamaAttention.forward.
Tensor SelfAttention::operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const {
  return call({}, [&](const Tensor&) {
    const Behaviour& behaviour = runtime().behaviour;
    Tensor kept;
    Heads heads = project(hidden, kept);
    const RotaryTables rotary = inputs.rotary.cos ? inputs.rotary : own_rotary_tables(inputs.batch, heads.value);
    if (model_.liger.rotary && spec_.rotates) {
      heads = {liger_rotate(heads.query), liger_rotate(heads.key), heads.value};
    } else if (model_.fused.rotary && spec_.rotates) {
      heads = {fused_rotate(heads.query), fused_rotate(heads.key), heads.value};
    } else if (spec_.rotates) {
      rotate(heads.query, heads.key, rotary, model_.rotary);
    }
    const bool has_own_cache = spec_.has_own_cache && (model_.uses_remote_code || behaviour.hybrids_have_own_cache);
    update_cache(heads, inputs, behaviour.cache_copies_states && !has_own_cache);

    // Inline code overwrites the module's own variables; a function has its own, which end with it.
    const bool is_inline = behaviour.attends_inline || model_.uses_remote_code;
    Heads variables = is_inline ? std::move(heads) : heads;
    AttentionCall settings = call_for(model_, spec_, kind_, inputs);
    settings.sinks = tensor(0);
    Tensor own_weights;
    Tensor output = attend(variables, settings, is_inline ? own_weights : weights);
    if (!is_inline) variables = {};
    output = joined_heads(output);
    if (spec_.gates_output) output = mul({output, sigmoid(kept)});
    return fused_output ? fused_output(output) : (*o_proj_)(output);
  });
}

// `kept` receives what Python holds to the end of forward: the output's gate, or the joint projection.
Heads SelfAttention::project(const Tensor& hidden, Tensor& kept) const {
  const Count width = spec_.heads * spec_.head_dim;
  const Count kv_width = spec_.kv_heads * spec_.head_dim;
  if (spec_.projections != Projections::separate) {
    kept = (*q_proj_)(hidden);
    const std::vector<Tensor> parts =
        spec_.projections == Projections::split
            ? split(kept, -1, {width, kv_width, kv_width})
            : std::vector{slice(kept, -1, width), slice(kept, -1, kv_width), slice(kept, -1, kv_width)};
    return {as_heads(parts[0], q_norm_), as_heads(parts[1], k_norm_), as_heads(parts[2], nullptr)};
  }
  std::array<Tensor, 3> fused;
  if (fused_projections) fused = fused_projections(hidden);
  const auto projected = [&](std::size_t i, const Linear* layer) {
    return fused[i] ? std::move(fused[i]) : (*layer)(hidden);
  };
  Tensor query = projected(0, q_proj_);
  if (spec_.gates_output) {
    const Shape pairs{query.size(0), query.size(1), spec_.heads, 2 * spec_.head_dim};
    const std::vector<Tensor> halves = split(reshape(query, pairs), -1, {spec_.head_dim, spec_.head_dim});
    kept = reshape(halves[1], query.shape().with(-1, width));
    query = halves[0];
  }
  return {as_heads(std::move(query), q_norm_), as_heads(projected(1, k_proj_), k_norm_),
          as_heads(projected(2, v_proj_), nullptr)};
}

Tensor SelfAttention::as_heads(Operand states, const Norm* norm) const {
  const Tensor x = states.take();
  const Count heads = x.numel() / (x.size(0) * x.size(1) * spec_.head_dim);
  const Tensor split_up = reshape(x, {x.size(0), x.size(1), heads, spec_.head_dim});
  return transpose(norm != nullptr ? (*norm)(split_up) : split_up, 1, 2);
}

// In older releases, each layer calls a `rotary_emb` of its own.
RotaryTables SelfAttention::own_rotary_tables(const BatchShape& batch, const Tensor& value) const {
  if (model_.rotary.kind == Rotary::Kind::alibi) return {};
  const bool are_cached = runtime().behaviour.rotary_tables == RotaryTablesAre::cached_by_each_layer;
  RotaryTables tables;
  rotary_emb_->call(value, [&](const Tensor&) {
    tables = (are_cached ? look_up_rotary_tables : rotary_tables)(batch, model_.rotary, value.dtype());
    return Tensor();
  });
  return tables;
}

LatentAttention::LatentAttention(Module& parent, const ModelSpec& model, const AttentionSpec& spec, NormKind norm,
                                 Attention kind)
    : TokenMixer(parent, model.names.attention), model_(model), spec_(spec), kind_(kind) {
  const auto& [query_rank, kv_rank, value_dim] = *spec.latent;
  const Count width = spec.heads * spec.head_dim;
  if (query_rank == 0) {
    query_.up = make<Linear>("q_proj", model.hidden_size, width);
  } else {
    query_ = {make<Linear>("q_a_proj", model.hidden_size, query_rank, spec.has_qkv_bias),
              make<Norm>("q_a_layernorm", query_rank, norm, LigerParts(), model.fused.norms),
              make<Linear>("q_b_proj", query_rank, width)};
  }
  key_value_ = {make<Linear>("kv_a_proj_with_mqa", model.hidden_size, kv_rank + model.rotary.dim, spec.has_qkv_bias),
                make<Norm>("kv_a_layernorm", kv_rank, norm, LigerParts(), model.fused.norms),
                make<Linear>("kv_b_proj", kv_rank, spec.heads * (spec.head_dim - model.rotary.dim + value_dim))};
  o_proj_ = make<Linear>("o_proj", spec.heads * value_dim, model.hidden_size, spec.has_output_bias);
}

// Mirrors DeepseekV3Attention.forward.
Tensor LatentAttention::operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const {
  return call({}, [&](const Tensor&) {
    const Count rope_dim = model_.rotary.dim;
    const Count nope_dim = spec_.head_dim - rope_dim;
    const Count value_dim = spec_.latent->value_dim;
    const auto as_heads = [&](const Tensor& x, Count heads) {
      return transpose(reshape(x, {x.size(0), x.size(1), heads, x.size(2) / heads}), 1, 2);
    };
    Tensor states = query_.down != nullptr ? (*query_.norm)((*query_.down)(hidden)) : hidden;
    states = (*query_.up)(states);
    std::vector<Tensor> query = split(as_heads(states, spec_.heads), -1, {nope_dim, rope_dim});
    const std::vector<Tensor> latent = split((*key_value_.down)(hidden), -1, {spec_.latent->kv_rank, rope_dim});
    const auto expand_latent = [&](const Tensor& x) {
      return split(as_heads((*key_value_.up)(x), spec_.heads), -1, {nope_dim, value_dim});
    };
    const bool is_late = runtime().behaviour.expands_latents_late && !model_.fused.is_megatrons;
    Tensor normed = (*key_value_.norm)(latent[0]);
    std::vector<Tensor> key_value = is_late ? std::vector<Tensor>() : expand_latent(std::exchange(normed, {}));
    Tensor shared_key =
        as_heads(exchanged("all_gather", latent[1], states.shape().with(-1, rope_dim), model_.share.sequence), 1);
    rotate(query[1], shared_key,
           inputs.rotary.cos ? inputs.rotary : rotary_tables(inputs.batch, model_.rotary, hidden.dtype()),
           model_.rotary);
    Heads narrow{{}, is_late ? as_heads(normed, 1) : Tensor(), shared_key};
    if (is_late) update_cache(narrow, inputs, true);
    Heads heads{cat({query[0], query[1]})};
    if (is_late) key_value = expand_latent(normed);
    heads.key = joined_key(key_value[0], expand(shared_key, query[1].shape()), is_late);
    heads.value = key_value[1];
    if (!is_late) update_cache(heads, inputs, runtime().behaviour.cache_copies_states);
    if (kind_ == Attention::flash && !model_.fused.is_megatrons) {
      heads.value = pad(heads.value, -1, std::max(value_dim, spec_.head_dim));
    }

    Heads variables = heads;
    Tensor output = attend(variables, call_for(model_, spec_, kind_, inputs), weights);
    variables = {};
    if (is_late) heads.value = {};  // Any padded copy was the attention function's own.
    output = joined_heads(slice(output, -1, value_dim));
    return (*o_proj_)(output);
  });
}

}  // namespace memplan
