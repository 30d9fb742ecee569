#pragma once

#include <array>
#include <functional>

#include "model_specs/families/model.hpp"
#include "simulator/models/attend.hpp"
#include "simulator/models/layers.hpp"

namespace memplan {

// Mirrors transformers' modeling_llama.py, LlamaAttention, with what other families add to it, such as Phi3Attention's
// joint projection and Qwen3NextAttention's output gate.
class SelfAttention final : public TokenMixer {
 public:
  SelfAttention(Module& parent, const ModelSpec& model, const AttentionSpec& spec, NormKind norm, Attention kind);
  Tensor operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const override;

  // These run in place of the projections, if set.
  std::function<std::array<Tensor, 3>(const Tensor& hidden)> fused_projections;
  std::function<Tensor(const Tensor& heads)> fused_output;

 private:
  Heads project(const Tensor& hidden, Tensor& kept) const;
  Tensor as_heads(Operand states, const Norm* norm) const;
  Tensor as_values(Operand states) const;
  void adjust(Heads& heads) const;
  RotaryTables own_rotary_tables(const BatchShape& batch, const Tensor& value) const;

  const ModelSpec& model_;
  const AttentionSpec& spec_;
  Attention kind_;
  Linear* q_proj_ = nullptr;  // or the joint one
  Linear* k_proj_ = nullptr;
  Linear* v_proj_ = nullptr;
  Linear* o_proj_ = nullptr;
  Module* rotary_emb_ = nullptr;
  Norm* q_norm_ = nullptr;
  Norm* k_norm_ = nullptr;
  Norm* late_norm_ = nullptr;
};

}  // namespace memplan
