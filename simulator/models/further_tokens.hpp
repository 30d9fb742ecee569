#pragma once

#include <vector>

#include "model_specs/families/model.hpp"
#include "simulator/models/layers.hpp"
#include "simulator/models/predictor.hpp"

namespace memplan {

// Multi-token prediction: for each further token, the hidden states are joined with the next token's embedding, and go
// through the head again (megatron/core/transformer/multi_token_prediction.py, MultiTokenPredictionLayer). The decoder
// layer that each also has is the last of the model's own, where it takes the same memory.
class FurtherTokens final : public Module {
 public:
  FurtherTokens(Module& parent, const ModelSpec& spec, const Embedding& embedding);

  // What the head gets for each further token.
  std::vector<Tensor> operator()(const Batch& batch, const Tensor& hidden) const;

 private:
  const ModelSpec& spec_;
  const Embedding* embedding_;  // A later stage of a pipeline has a copy.
  const Norm* norm_;
  std::vector<const Linear*> projections_;
};

}  // namespace memplan
