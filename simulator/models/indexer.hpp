#pragma once

#include "model_specs/families/model.hpp"
#include "simulator/models/layer_parts.hpp"
#include "simulator/models/layers.hpp"

namespace memplan {

// The attention module holds all three while it attends.
struct Selection {
  Tensor indices;
  Tensor chosen;
  Tensor mask;
};

// Chooses the tokens that each token attends to (modeling_glm_moe_dsa.py, GlmMoeDsaIndexer). transformers has no sparse
// kernel for it, so the choice becomes a dense mask, and costs memory in place of saving any.
class Indexer final : public Module {
 public:
  Indexer(Module& parent, const ModelSpec& model, const IndexerSpec& spec, Count query_rank);

  Selection operator()(const Tensor& hidden, const Tensor& narrow_query, const LayerInputs& inputs,
                       Attention kind) const;

 private:
  Tensor choose(const Tensor& hidden, const Tensor& narrow_query, const LayerInputs& inputs) const;

  const IndexerSpec& spec_;
  Linear query_;
  Linear key_;
  Norm key_norm_;
  Linear head_weights_;
};

}  // namespace memplan
