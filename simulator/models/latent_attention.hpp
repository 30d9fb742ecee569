#pragma once

#include "simulator/models/attend.hpp"
#include "simulator/models/indexer.hpp"

namespace memplan {

// DeepSeek's attention, whose keys and values come from one narrow projection (modeling_deepseek_v3.py,
// DeepseekV3Attention).
class LatentAttention final : public TokenMixer {
 public:
  LatentAttention(Module& parent, const ModelSpec& model, const AttentionSpec& spec, NormKind norm, Attention kind);
  Tensor operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const override;

 private:
  struct LowRank {
    Linear* down = nullptr;
    Norm* norm = nullptr;
    Linear* up = nullptr;
  };

  const ModelSpec& model_;
  const AttentionSpec& spec_;
  Attention kind_;
  LowRank query_;
  LowRank key_value_;
  Linear* o_proj_ = nullptr;
  Indexer* indexer_ = nullptr;
};

}  // namespace memplan
