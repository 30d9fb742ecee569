#include "simulator/models/causal_lm.hpp"

#include <algorithm>

#include "simulator/operators/autocast.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {

CausalLm::CausalLm(const ModelSpec& spec, Kernels kernels)
    : Module(spec.dtype), spec_(spec), attention_(kernels.attention) {
  const ModuleNames& names = spec.names;
  if (spec.vision) {
    composite_ = make<Module>(names.composite);
    if (spec.audio) audio_tower_ = add_audio_tower(*composite_, spec, kernels.attention);
    tower = add_vision_tower(*composite_, spec, kernels.attention);
  }
  decoder_ = (spec.vision ? composite_ : this)->make<Module>(names.decoder);
  embed_tokens =
      decoder_->make<Embedding>(names.embedding, spec.share.has_embedding ? spec.vocabulary : 0, spec.hidden_size);
  embed_tokens->scales_output =
      spec.scaling == EmbeddingScaling::in_embedding ||
      (spec.scaling == EmbeddingScaling::in_decoder && runtime().behaviour.gemma_embedding_scales);
  for (Count i = 0; i < spec.depth(); ++i) layers_.push_back(decoder_->make<DecoderLayer>(i, spec, kernels));
  norm_ = decoder_->make<Norm>(names.norm, spec.share.has_head ? spec.hidden_size : 0, spec.final_norm, spec.liger,
                               spec.fused.norms);
  rotary_emb_ = decoder_->make<Module>("rotary_emb");
  if (spec.layer_embeddings.width > 0) layer_embeddings_ = decoder_->make<LayerEmbeddings>(spec);
  if (layer_embeddings_ != nullptr && spec.vision && runtime().behaviour.reads_padding_row) {
    composite_->borrow_parameter(*embed_tokens->own_parameters().front());
    composite_->borrows_late = true;
  }
  const Count outputs = spec.head.labels > 0 ? spec.head.labels : spec.vocabulary;
  lm_head = spec.head.ties_embeddings ? make<Linear>(names.head, *embed_tokens->own_parameters().front())
                                      : make<Linear>(names.head, spec.hidden_size, spec.share.has_head ? outputs : 0);
  lm_head->set_role(Role::logits);
  lm_head->normalizes_weight = spec.head.normalizes_weight;
  loss_scope = make<Module>("loss");
  if (spec.head.further_tokens > 0) further_tokens = make<FurtherTokens>(spec, *embed_tokens);
  add_position_buffers();
}

void CausalLm::add_position_buffers() {
  const ModelSpec& spec = spec_;
  if (spec.vision && spec.vision->kind == VisionSpec::Kind::pixtral && runtime().behaviour.tower_caches_frequencies) {
    const Shape table{spec.vision->most_side * spec.vision->most_side, spec.vision->width / spec.vision->heads};
    for (const char* name : {"inv_freq", "original_inv_freq"}) {
      buffers.push_back({name, tower->id(), without_data(table, DType::fp32)});
    }
  }
  if (spec.audio && spec.audio->most_positions > 0) {
    const Shape table{spec.audio->most_positions, spec.audio->width};
    buffers.push_back({"positional_embedding", audio_tower_->id(), without_data(table, DType::fp32)});
  }
  const bool transformers_caches = runtime().behaviour.rotary_tables == RotaryTablesAre::cached_by_each_layer &&
                                   !spec.uses_remote_code && !spec.fused.is_megatrons;
  if (!transformers_caches && !spec.rotary.is_cached_by_each_layer) return;
  for (const DecoderLayer* layer : layers_) {
    for (const char* name : {"cos_cached", "sin_cached"}) {
      buffers.push_back(
          {name, layer->mixer().id(), without_data({spec.context_length, spec.attention()->head_dim}, spec.dtype)});
    }
  }
}

// ms-swift's template/base.py, _get_inputs_embeds_hf, runs in a hook, before the `forward` that has the autocast.
Tensor CausalLm::embed_ahead(const Batch& batch) const {
  const Autocast off(std::nullopt);
  Tensor embeddings = with_sound(batch, (*embed_tokens)(batch.input_ids));
  for (const auto& [pixels, pictures] :
       {std::tie(batch.image_pixels, batch.shape.images), std::tie(batch.frame_pixels, batch.shape.frames)}) {
    if (pictures.count == 0) continue;
    const Tensor narrow = to(pixels, spec_.dtype);
    const Tensor tokens = (*tower)(narrow, pictures).tokens;
    embeddings = masked_scatter(embeddings, to(tokens, embeddings.dtype()));
  }
  return embeddings;
}

Tensor CausalLm::hidden_states(const Batch& batch, Collected& collected) const {
  if (embeds_ahead) {
    collected.embeddings = embed_ahead(batch);
    const auto run = [&](const Tensor&) { return decode(batch, collected.embeddings, {}, collected); };
    return composite_->call({}, [&](const Tensor&) { return decoder_->call({}, run); });
  }
  const Module& body = spec_.vision ? *composite_ : *decoder_;
  return body.call({}, [&](const Tensor&) { return embed_and_decode(batch, collected); });
}

Tensor CausalLm::embed_and_decode(const Batch& batch, Collected& collected) const {
  if (!spec_.share.has_embedding) return decode(batch, batch.received, {}, collected);
  Tensor embeddings = (*embed_tokens)(batch.input_ids);
  if (spec_.scaling == EmbeddingScaling::after_embedding) embeddings = mul_scalar(embeddings);
  if (tower == nullptr) {
    embeddings = to_own_part(embeddings);
    return decode(batch, embeddings, {}, collected);
  }
  if (Hooks* hooks = runtime().module_hooks; hooks != nullptr && composite_->borrows_late) {
    hooks->before_borrowing(*composite_);
  }
  embeddings = with_sound(batch, embeddings);
  std::vector<Tensor> variables;
  std::vector<Tensor> deepstack;
  for (const auto& [pixels, pictures] :
       {std::tie(batch.image_pixels, batch.shape.images), std::tie(batch.frame_pixels, batch.shape.frames)}) {
    if (pictures.count == 0) continue;
    VisionOutput seen = (*tower)(pixels, pictures);
    const Behaviour& behaviour = runtime().behaviour;
    if (spec_.vision->returns_last_hidden || behaviour.holds_tower_outputs) {
      std::vector<Tensor>& holder = behaviour.returns_tower_outputs ? collected.tower_outputs : variables;
      holder.insert(holder.end(), {seen.last_hidden, seen.tokens});
      holder.insert(holder.end(), seen.deepstack.begin(), seen.deepstack.end());
    }
    deepstack.insert(deepstack.end(), seen.deepstack.begin(), seen.deepstack.end());
    seen.last_hidden = {};
    seen.tokens = to(clone(std::move(seen.tokens)), embeddings.dtype());
    variables.push_back(seen.tokens);
    if (behaviour.counts_image_tokens_by_indexing) {
      const Tensor positions = empty("nonzero", {seen.tokens.numel(), 3}, DType::int64);
      empty_like("index", seen.tokens);
    }
    embeddings = masked_scatter(embeddings, seen.tokens);
  }
  for (Tensor& level : deepstack) level = runtime().behaviour.holds_tower_outputs ? clone(level) : level;
  embeddings = to_own_part(embeddings);
  return decoder_->call({}, [&](const Tensor&) { return decode(batch, embeddings, deepstack, collected); });
}

Tensor CausalLm::with_sound(const Batch& batch, const Tensor& embeddings) const {
  if (!batch.audio_features) return embeddings;
  return masked_scatter(embeddings, to((*audio_tower_)(batch.audio_features), embeddings.dtype()));
}

Tensor CausalLm::to_own_part(const Tensor& embeddings) const {
  const Count ranks = spec_.share.sequence;
  return exchanged("reduce_scatter", embeddings, embeddings.shape().with(1, embeddings.size(1) / ranks), ranks);
}

CausalLm::Masks CausalLm::make_masks(const Batch& batch, DType dtype) const {
  const Behaviour& behaviour = runtime().behaviour;
  const BatchShape& shape = batch.shape;
  if (spec_.fused.is_megatrons) return {};
  if (shape.has_square_mask) return {batch.attention_mask, batch.attention_mask};
  if (spec_.rotary.kind == Rotary::Kind::alibi) {
    const Shape biases{1, spec_.attention()->heads, shape.length, shape.length};
    if (!alibi_) alibi_ = empty("alibi", biases, dtype);
    return {add({empty("attention_mask", biases.with(0, shape.samples).with(1, 1), dtype), alibi_})};
  }
  const auto mask_for = [&](Count window) {
    const AttentionSpec* last = spec_.layers.back().attention();
    const Attention kind = window == 0 && last != nullptr ? kernel_for(*last, attention_) : attention_;
    return attention_mask(kind, shape, window, dtype, spec_.masks.is_always_made);
  };
  if (behaviour.masks_are_additive) {
    const Tensor mask = mask_for(
        std::max(spec_.masks.window, behaviour.declared_window_is_always_on ? spec_.masks.declared_window : 0));
    return {mask, mask};
  }
  const bool slides = std::ranges::any_of(spec_.layers, [](const LayerSpec& layer) { return layer.window() > 0; });
  const bool makes_unused = spec_.masks.builds_sliding && behaviour.experts != ExpertsAre::looped_over_modules;
  return {spec_.masks.builds_full ? mask_for(0) : Tensor(),
          slides || makes_unused ? mask_for(slides ? spec_.masks.window : 1) : Tensor()};
}

RotaryTables CausalLm::shared_rotary_tables(const BatchShape& batch, const Tensor& embeddings, Count dim) const {
  RotaryTables tables;
  const bool are_shared = spec_.uses_remote_code || spec_.fused.is_megatrons ||
                          runtime().behaviour.rotary_tables == RotaryTablesAre::shared;
  if (!are_shared || spec_.rotary.kind == Rotary::Kind::alibi || dim == 0) return tables;
  Rotary rotary = spec_.rotary;
  rotary.dim = dim;
  rotary_emb_->call(embeddings, [&](const Tensor& x) {
    tables = rotary_tables(batch, rotary, x.dtype());
    return Tensor();
  });
  return tables;
}

Tensor CausalLm::decode(const Batch& batch, const Tensor& embeddings, const std::vector<Tensor>& deepstack,
                        Collected& collected) const {
  Tensor looked_up = layer_embeddings_ != nullptr ? layer_embeddings_->look_up(batch.input_ids) : Tensor();
  const Tensor by_layer = looked_up ? layer_embeddings_->project(embeddings, looked_up) : Tensor();
  if (tower == nullptr) looked_up = {};  // Otherwise the caller has made it, and holds it.
  const bool lends = spec_.attention() != nullptr && spec_.attention()->sharing;
  const auto lending = lends ? std::make_shared<std::array<LentStates, 2>>() : nullptr;
  const Tensor positions = empty("arange", Shape{batch.shape.length}, DType::int64);
  const Masks masks = make_masks(batch, embeddings.dtype());
  const RotaryTables rotary =
      shared_rotary_tables(batch.shape, embeddings, std::max(spec_.rotary.dim, spec_.rotary.dim_of_full_layers));
  const RotaryTables sliding_rotary =
      spec_.rotary.differs_by_layer_kind && !runtime().behaviour.family_has_plain_rotary_tables
          ? shared_rotary_tables(batch.shape, embeddings, spec_.rotary.dim)
          : rotary;
  const bool scales = spec_.scaling == EmbeddingScaling::in_decoder && !embed_tokens->scales_output;
  Tensor hidden = scales ? mul_scalar(embeddings) : embeddings;
  const std::size_t levels = spec_.vision ? spec_.vision->deepstack_blocks.size() : 0;
  const bool keeps_hidden_states = batch.wanted == Wanted::values || batch.wants_hidden_states;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    if (keeps_hidden_states) collected.hidden_states.push_back(hidden);
    const LayerSpec& layer = spec_.layers[i];
    const bool slides = layer.window() > 0;
    const Tensor& mask = slides ? masks.sliding : masks.full;
    hidden = (*layers_[i])(
        hidden, {batch.shape, layer.attention() != nullptr ? mask : Tensor(), slides ? sliding_rotary : rotary,
                 &collected, by_layer ? select(by_layer, 2) : Tensor(),
                 layer.borrows_keys() || !lends ? collected.lent[slides ? 1 : 0] : LentStates(), lending});
    for (std::size_t level = i; i < levels && level < deepstack.size(); level += levels) {
      if (keeps_hidden_states && level == i) collected.hidden_states.push_back(hidden);  // A hook has taken it.
      hidden = clone(hidden);
      const Tensor indices = empty("nonzero", Shape{deepstack[level].size(0)}, DType::int64);
      const Tensor rows = gather_rows(reshape(hidden, {hidden.numel() / hidden.size(-1), hidden.size(-1)}), indices);
      hidden = assign(hidden, add({rows, deepstack[level]}));
    }
  }
  collected.lent = {};
  return spec_.share.has_head ? (*norm_)(hidden) : hidden;
}

}  // namespace memplan
