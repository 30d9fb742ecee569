#pragma once

#include "model_specs/job/recipe.hpp"
#include "simulator/models/predictor.hpp"

namespace memplan {

// The model runs without labels, and the trainer takes each token's cross-entropy from its logits.
Tensor compute_token_losses(const TokenLosses& loss, Predictor& policy, Batch batch);

Tensor compute_anchored_loss(Predictor& policy, Predictor& reference, Batch batch);

}  // namespace memplan
