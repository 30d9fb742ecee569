#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "model_specs/families/model.hpp"
#include "simulator/models/mlp.hpp"
#include "simulator/models/stacked_experts.hpp"

namespace memplan {

// A sparse mixture of experts. Tokens are spread evenly, which matters only where the experts run one at a time.
// It mirrors transformers' modeling_qwen2_moe.py, Qwen2MoeSparseMoeBlock, and its like in other families, such as
// modeling_deepseek_v3.py, DeepseekV3MoE.
class SparseMoe : public FeedForward {
 public:
  SparseMoe(Module& parent, const ModelSpec& model, const ExpertsSpec& spec);
  Tensor operator()(const Tensor& x, Collected* collected) const override;
  Module& experts() const { return *experts_; }

  enum class Weight : std::uint8_t { router, gate_up, down };
  const Tensor& tensor_of(Weight weight) const;
  std::optional<QuantizedWeight>& quantized(Weight weight) { return quantized_[static_cast<std::size_t>(weight)]; }
  Shape shape_of(Weight weight) const;
  void adapt(Weight weight, const WeightAdapter& adapter) { adapters_[static_cast<std::size_t>(weight)] = &adapter; }

  // Under Megatron, these take over the stacked experts' two products.
  std::unique_ptr<Linear::Adapter> gate_up_adapter;
  std::unique_ptr<Linear::Adapter> down_adapter;
  std::unique_ptr<Linear::Adapter> router_adapter;  // It gives only what it adds to the logits.

 protected:
  // For a block that makes its own parts.
  SparseMoe(Module& parent, const std::string& name, const ModelSpec& model, const ExpertsSpec& spec);

  void add_experts();
  WeightInUse in_use(Weight weight) const;
  Tensor run_experts(const Tensor& rows, const Tensor& scores) const;
  const ExpertsSpec& spec() const { return spec_; }

 private:
  // The block is as transformers 4 has it.
  bool is_older() const {
    return runtime().behaviour.experts == ExpertsAre::looped_over_modules && !model_.fused.is_megatrons;
  }
  void add_router();
  Tensor route(const Tensor& rows, Tensor& logits) const;
  Tensor run_grouped(const Tensor& rows, const Tensor& scores, WeightInUse& first, WeightInUse& second) const;
  Tensor run_permuted(const Tensor& rows, const Tensor& scores) const;
  Tensor run_dispatched(const Tensor& rows, const Tensor& scores) const;
  Tensor run_in_turn(const Tensor& rows, const Tensor& scores, WeightInUse& first, WeightInUse& second) const;
  Tensor run_on_slices(const Tensor& rows, const Tensor& scores) const;
  Tensor run_all_on_all(const Tensor& rows, const Tensor& first, const Tensor& second) const;
  Tensor activate(const Tensor& gate_up) const;

  const ModelSpec& model_;
  const ExpertsSpec& spec_;
  Module* router_ = nullptr;
  Linear* linear_router_ = nullptr;
  Module* experts_ = nullptr;
  std::vector<const GatedMlp*> modules_;  // where each expert, or each Bundle of them, is one
  Tensor gate_up_;                        // where they are stacked
  Tensor down_;
  Tensor gate_up_bias_;
  Tensor down_bias_;
  FeedForward* shared_ = nullptr;
  Linear* shared_gate_ = nullptr;
  std::array<const WeightAdapter*, 3> adapters_{};
  std::array<std::optional<QuantizedWeight>, 3> quantized_;
};

}  // namespace memplan
