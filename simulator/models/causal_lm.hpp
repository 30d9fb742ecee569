#pragma once

#include <deque>
#include <vector>

#include "simulator/models/decoder_layer.hpp"
#include "simulator/models/further_tokens.hpp"
#include "simulator/models/predictor.hpp"
#include "simulator/models/towers/audio_tower.hpp"
#include "simulator/models/towers/vision_tower.hpp"
#include "simulator/tensors/holding.hpp"

namespace memplan {

// transformers' `*ForCausalLM`, for every family. It has the head's weights, and losses/head.hpp runs them.
class CausalLm final : public Module {
 public:
  CausalLm(const ModelSpec& spec, Kernels kernels);
  // `self.model(...)`: from the tokens to the last hidden states.
  Tensor hidden_states(const Batch& batch, Collected& collected) const;
  const ModelSpec& spec() const { return spec_; }
  const Norm& final_norm() const { return *norm_; }

  VisionTower* tower = nullptr;
  Embedding* embed_tokens = nullptr;
  Linear* lm_head = nullptr;
  FurtherTokens* further_tokens = nullptr;
  Module* loss_scope = nullptr;  // only a name for the loss's tensors
  std::deque<Parameter> buffers;
  bool embeds_ahead = false;  // It is called with `inputs_embeds`, which already hold the pictures.

 private:
  void add_position_buffers();
  struct Masks {
    Tensor full;
    Tensor sliding;
  };

  Tensor embed_ahead(const Batch& batch) const;
  Tensor embed_and_decode(const Batch& batch, Collected& collected) const;
  Tensor decode(const Batch& batch, const Tensor& embeddings, const std::vector<Tensor>& deepstack,
                Collected& collected) const;
  Masks make_masks(const Batch& batch, DType dtype) const;
  Tensor with_sound(const Batch& batch, const Tensor& embeddings) const;
  RotaryTables shared_rotary_tables(const BatchShape& batch, const Tensor& embeddings, Count dim) const;
  Tensor to_own_part(const Tensor& embeddings) const;

  const ModelSpec& spec_;
  Attention attention_;
  Module* composite_ = nullptr;  // holds the tower and the decoder
  Module* decoder_ = nullptr;
  AudioTower* audio_tower_ = nullptr;
  LayerEmbeddings* layer_embeddings_ = nullptr;
  std::vector<const DecoderLayer*> layers_;
  Norm* norm_ = nullptr;
  Module* rotary_emb_ = nullptr;
  mutable Tensor alibi_;  // made at first use
  Holding holding_{Holder::parameters, alibi_};
};

}  // namespace memplan
