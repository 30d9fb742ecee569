#pragma once

#include "simulator/models/attend.hpp"
#include "simulator/models/layers.hpp"

namespace memplan {

// Gemma 4's attention (modeling_gemma4.py, Gemma4TextAttention). A layer may make its values from its keys, or borrow
// both from an earlier layer.
class SharingAttention final : public TokenMixer {
 public:
  SharingAttention(Module& parent, const ModelSpec& model, Count layer, Attention kind);

  Tensor operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const override;
  bool lends() const { return lends_; }

 private:
  void make_states(const Tensor& hidden, const LayerInputs& inputs, Heads& heads) const;
  Tensor as_heads(const Tensor& states) const;

  const ModelSpec& model_;
  const AttentionSpec& spec_;
  Attention kind_;
  bool lends_;
  Linear* q_proj_ = nullptr;
  Linear* k_proj_ = nullptr;
  Linear* v_proj_ = nullptr;
  Linear* o_proj_ = nullptr;
  Norm* q_norm_ = nullptr;
  Norm* k_norm_ = nullptr;
  Norm* v_norm_ = nullptr;
};

}  // namespace memplan
