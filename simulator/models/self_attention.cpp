#include "simulator/models/self_attention.hpp"

#include <algorithm>
#include <utility>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/fused.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {

SelfAttention::SelfAttention(Module& parent, const ModelSpec& model, const AttentionSpec& spec, NormKind norm,
                             Attention kind)
    : TokenMixer(parent, model.names.attention), model_(model), spec_(spec), kind_(kind) {
  const Count width = spec.heads * spec.head_dim;
  const Count kv_width = spec.kv_heads * spec.head_dim;
  const Count value_dim = spec.value_dim > 0 ? spec.value_dim : spec.head_dim;
  const auto add_output = [&] {
    o_proj_ = make<Linear>(model.names.output, spec.heads * value_dim, model.hidden_size, spec.has_output_bias);
  };
  if (spec.has_sinks) add_parameter("sinks", {spec.heads});
  if (spec.projections == Projections::separate) {
    q_proj_ = make<Linear>("q_proj", model.hidden_size, spec.gates_output ? 2 * width : width, spec.has_qkv_bias);
    k_proj_ = make<Linear>("k_proj", model.hidden_size, kv_width, spec.has_qkv_bias);
    v_proj_ = make<Linear>("v_proj", model.hidden_size, spec.kv_heads * value_dim, spec.has_qkv_bias);
  } else {
    if (!model.uses_remote_code) add_output();
    q_proj_ = make<Linear>(model.names.qkv, model.hidden_size, width + 2 * kv_width, spec.has_qkv_bias);
  }
  if (o_proj_ == nullptr) add_output();
  rotary_emb_ = make<Module>("rotary_emb");
  if (spec.qk_norm == QkNorm::after_rotation) late_norm_ = make<Norm>("qk_norm", 0, NormKind::unweighted);
  if (spec.qk_norm == QkNorm::none || late_norm_ != nullptr) return;
  const bool is_of_each = spec.qk_norm == QkNorm::of_each_head;
  const LigerParts liger =
      !model.liger.patches_built_model || model.liger.patches_built_qk_norms ? model.liger : LigerParts();
  q_norm_ = make<Norm>("q_norm", is_of_each ? spec.head_dim : width, norm, liger, model.fused.norms);
  k_norm_ = make<Norm>("k_norm", is_of_each ? spec.head_dim : kv_width, norm, liger, model.fused.norms);
}

// Mirrors LlamaAttention.forward.
Tensor SelfAttention::operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const {
  return call({}, [&](const Tensor&) {
    const Behaviour& behaviour = runtime().behaviour;
    Tensor kept;
    Heads heads = project(hidden, kept);
    const RotaryTables rotary =
        inputs.rotary.cos || !spec_.rotates ? inputs.rotary : own_rotary_tables(inputs.batch, heads.value);
    if (model_.liger.rotary && spec_.rotates) {
      heads = {liger_rotate(heads.query), liger_rotate(heads.key), heads.value};
    } else if (model_.fused.rotary && spec_.rotates) {
      heads = {fused_rotate(heads.query), fused_rotate(heads.key), heads.value};
    } else if (spec_.rotates) {
      rotate(heads.query, heads.key, rotary, model_.rotary);
    }
    adjust(heads);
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

// What a few families do between the rotation and the cache.
void SelfAttention::adjust(Heads& heads) const {
  if (late_norm_ != nullptr) {
    heads.query = (*late_norm_)(heads.query);
    heads.key = (*late_norm_)(heads.key);
  }
  if (spec_.query_scaling == QueryScaling::none) return;
  const DType dtype = heads.query.dtype();
  const bool widens = spec_.query_scaling == QueryScaling::in_fp32;
  const Tensor scales = empty("mul", {1, 1, heads.query.size(2), 1}, widens ? DType::fp32 : dtype);
  heads.query = to(mul({heads.query, scales}), dtype);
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
          as_values(projected(2, v_proj_))};
}

Tensor SelfAttention::as_heads(Operand states, const Norm* norm) const {
  Tensor x = states.take();
  if (norm != nullptr && spec_.qk_norm == QkNorm::of_all_heads) x = (*std::exchange(norm, nullptr))(x);
  const Count heads = x.numel() / (x.size(0) * x.size(1) * spec_.head_dim);
  const Tensor split_up = reshape(x, {x.size(0), x.size(1), heads, spec_.head_dim});
  return transpose(norm != nullptr ? (*norm)(split_up) : split_up, 1, 2);
}

Tensor SelfAttention::as_values(Operand states) const {
  if (spec_.value_dim == 0) return as_heads(states.take(), nullptr);
  const Tensor x = states.take();
  return mul_scalar(transpose(reshape(x, {x.size(0), x.size(1), spec_.kv_heads, spec_.value_dim}), 1, 2));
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

}  // namespace memplan
