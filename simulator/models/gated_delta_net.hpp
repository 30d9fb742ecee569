#pragma once

#include <vector>

#include "simulator/models/layer_parts.hpp"
#include "simulator/models/layers.hpp"
#include "simulator/operators/delta_rule.hpp"

namespace memplan {

enum class DeltaRuleKernels { none, rule_and_norm, convolution_too };

// The linear attention of Qwen3-Next and Qwen3.5. It mirrors transformers' modeling_qwen3_next.py,
// Qwen3NextGatedDeltaNet, and modeling_qwen3_5.py, Qwen3_5GatedDeltaNet.
class GatedDeltaNet final : public TokenMixer {
 public:
  GatedDeltaNet(Module& parent, Count hidden_size, const DeltaRuleSpec& spec, DeltaRuleKernels kernels);
  Tensor operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const override;

 private:
  struct Projected {
    Tensor mixed;  // the query, key and value
    Tensor gate;
    Tensor beta;
    Tensor decay;
    std::vector<Tensor> intermediates;  // that Python's variables still hold
  };

  Projected project(const Tensor& hidden) const;
  Tensor apply_rule(const DeltaRuleInputs& inputs) const;
  Tensor convolve(const Tensor& mixed) const;
  Tensor normalize(const Tensor& states, const Tensor& gate) const;
  Count key_width() const { return spec_.key_heads * spec_.key_dim; }
  Count value_width() const { return spec_.value_heads * spec_.value_dim; }

  const DeltaRuleSpec& spec_;
  DeltaRuleKernels kernels_;
  Convolution* conv1d_ = nullptr;
  std::vector<const Linear*> in_proj_;
  Module* norm_ = nullptr;
  Linear* out_proj_ = nullptr;
};

}  // namespace memplan
