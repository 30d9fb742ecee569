#pragma once

#include "model_specs/families/model.hpp"
#include "simulator/models/layers.hpp"

namespace memplan {

// Gemma 4's second embedding, which has a part for each layer (modeling_gemma4.py, Gemma4TextModel.get_per_layer_inputs
// and project_per_layer_inputs).
class LayerEmbeddings final : public Module {
 public:
  LayerEmbeddings(Module& decoder, const ModelSpec& model);

  Tensor look_up(const Tensor& ids) const { return table_(ids); }
  // Returns [batch, length, layers, width].
  Tensor project(const Tensor& embeddings, const Tensor& looked_up) const;

 private:
  Count width_;
  Embedding table_;
  Linear projection_;
  Norm norm_;
};

// The last step of a layer, which takes its part in (the same file, Gemma4TextDecoderLayer.forward).
class LayerEmbeddingGate final : public Module {
 public:
  LayerEmbeddingGate(Module& layer, const ModelSpec& model);

  Tensor operator()(const Tensor& hidden, const Tensor& own_embeddings) const;

 private:
  Linear gate_;
  Linear projection_;
  Norm norm_;
};

}  // namespace memplan
