#include "simulator/models/latent_attention.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/parallel.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// Latent attention's key, either concatenated or copied into an empty tensor in two steps.
Tensor joined_key(const Tensor& own, const Tensor& shared, bool copies_in) {
  if (!copies_in) return cat({own, shared});
  const Tensor key = empty("new_empty", own.shape().with(-1, own.size(-1) + shared.size(-1)), own.dtype());
  return assign(assign(key, own), shared);
}

}  // namespace

LatentAttention::LatentAttention(Module& parent, const ModelSpec& model, const AttentionSpec& spec, NormKind norm,
                                 Attention kind)
    : TokenMixer(parent, model.names.attention), model_(model), spec_(spec), kind_(kind) {
  const auto& [query_rank, kv_rank, value_dim, indexer] = *spec.latent;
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
  if (indexer) indexer_ = make<Indexer>(model, *indexer, query_rank);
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
    const Tensor narrow_query = indexer_ != nullptr ? states : Tensor();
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

    AttentionCall settings = call_for(model_, spec_, kind_, inputs);
    const Selection selection = indexer_ != nullptr ? (*indexer_)(hidden, narrow_query, inputs, kind_) : Selection();
    if (selection.mask) settings.mask = selection.mask;
    Heads variables = heads;
    Tensor output = attend(variables, settings, weights);
    variables = {};
    if (is_late) heads.value = {};  // Any padded copy was the attention function's own.
    output = joined_heads(slice(output, -1, value_dim));
    return (*o_proj_)(output);
  });
}

}  // namespace memplan
