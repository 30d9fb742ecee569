#pragma once

#include "simulator/models/experts.hpp"

namespace memplan {

// Gemma 4 runs its MLP and its experts side by side on the residual, each between norms of its own
// (modeling_gemma4.py, Gemma4TextDecoderLayer.forward).
class ExpertsBesideMlp final : public SparseMoe {
 public:
  ExpertsBesideMlp(Module& layer, const ModelSpec& model, const ExpertsSpec& spec);

  Tensor operator()(const Tensor& residual, Collected* collected) const override;

 private:
  Tensor route_scaled(const Tensor& rows) const;

  GatedMlp* mlp_ = nullptr;
  Module* scaling_router_ = nullptr;
  Norm* router_norm_ = nullptr;
  Linear* router_projection_ = nullptr;
  Norm* before_mlp_ = nullptr;
  Norm* after_mlp_ = nullptr;
  Norm* before_experts_ = nullptr;
  Norm* after_experts_ = nullptr;
};

// Llama 4 sends every token through every expert, scaled to zero for those that it did not choose
// (modeling_llama4.py, Llama4TextMoe).
class DenselyRunExperts final : public SparseMoe {
 public:
  DenselyRunExperts(Module& layer, const ModelSpec& model, const ExpertsSpec& spec);

  Tensor operator()(const Tensor& x, Collected* collected) const override;

 private:
  Tensor run_all(const Tensor& copies) const;

  Module* linear_router_ = nullptr;
  GatedMlp* shared_expert_ = nullptr;
};

}  // namespace memplan
