#include "simulator/models/sharing_attention.hpp"

#include <algorithm>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// The last layer of each kind that has keys of its own lends them, even where none borrows.
bool is_lender(const ModelSpec& model, Count layer) {
  const LayerSpec& own = model.layers[layer];
  if (own.borrows_keys()) return false;
  return std::none_of(model.layers.begin() + layer + 1, model.layers.end(),
                      [&](const LayerSpec& later) { return later.window() == own.window() && !later.borrows_keys(); });
}

}  // namespace

SharingAttention::SharingAttention(Module& parent, const ModelSpec& model, Count layer, Attention kind)
    : TokenMixer(parent, model.names.attention),
      model_(model),
      spec_(*model.layers[layer].attention()),
      kind_(kind),
      lends_(is_lender(model, layer)) {
  const auto projection = [&](const char* name, Count heads) {
    return make<Linear>(name, model.hidden_size, heads * spec_.head_dim, spec_.has_qkv_bias);
  };
  const auto norm = [&](const char* name, NormKind norm_kind) {
    return make<Norm>(name, spec_.head_dim, norm_kind, model.liger);
  };
  const KeySharing& sharing = spec_.sharing.value();
  q_proj_ = projection("q_proj", spec_.heads);
  q_norm_ = norm("q_norm", model.layers[layer].norm);
  if (!sharing.borrows) {
    k_norm_ = norm("k_norm", model.layers[layer].norm);
    v_norm_ = norm("v_norm", NormKind::unweighted);
    k_proj_ = projection("k_proj", spec_.kv_heads);
    if (!sharing.keys_are_values) v_proj_ = projection("v_proj", spec_.kv_heads);
  }
  o_proj_ = make<Linear>("o_proj", spec_.heads * spec_.head_dim, model.hidden_size, spec_.has_output_bias);
}

Tensor SharingAttention::operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const {
  return call({}, [&](const Tensor&) {
    Heads heads{as_heads((*q_proj_)(hidden)), inputs.borrowed.key, inputs.borrowed.value};
    heads.query = (*q_norm_)(heads.query);
    heads.query = rotated(transpose(heads.query, 1, 2), inputs.rotary);
    if (k_proj_ != nullptr) make_states(hidden, inputs, heads);
    Heads variables = heads;
    Tensor output = attend(variables, call_for(model_, spec_, kernel_for(spec_, kind_), inputs), weights);
    variables = {};
    output = joined_heads(output);
    return (*o_proj_)(output);
  });
}

void SharingAttention::make_states(const Tensor& hidden, const LayerInputs& inputs, Heads& heads) const {
  heads.key = as_heads((*k_proj_)(hidden));
  heads.value = v_proj_ != nullptr ? as_heads((*v_proj_)(hidden)) : heads.key;
  heads.key = (*k_norm_)(heads.key);
  heads.key = rotated(transpose(heads.key, 1, 2), inputs.rotary);
  heads.value = transpose((*v_norm_)(heads.value), 1, 2);
  update_cache(heads, inputs, true);
  if (!lends_) return;
  const std::size_t kind = spec_.window > 0 ? 1 : 0;
  // A graph that leads back to a checkpoint, which holds the dict, would never be freed.
  const bool keeps_graph = runtime().in_backward && runtime().saved_tensor_hooks == nullptr;
  LentStates& entry = (*inputs.lending)[kind];
  // The borrowers reach the first pass's states only through this entry, so a recomputation frees those.
  if (keeps_graph && entry.key) {
    entry.key.drop_data();
    entry.value.drop_data();
  }
  entry = keeps_graph || !runtime().grad_enabled ? LentStates{heads.key, heads.value}
                                                 : LentStates{heads.key.detach(), heads.value.detach()};
  if (inputs.collected != nullptr) inputs.collected->lent[kind] = {heads.key, heads.value};
}

Tensor SharingAttention::as_heads(const Tensor& states) const {
  return reshape(states, {states.size(0), states.size(1), states.size(2) / spec_.head_dim, spec_.head_dim});
}

}  // namespace memplan
