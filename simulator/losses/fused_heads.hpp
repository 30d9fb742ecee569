#pragma once

#include "model_specs/job/losses.hpp"
#include "simulator/models/predictor.hpp"

// Heads that never make all the logits. Each takes the place of the model's own, as `Batch::head`.

namespace memplan {

// trl/trainer/utils.py, add_fused_lm_head, and kernels/chunked_logprob.py, ChunkedLogProbFunction.
FusedHead tiled_head(const TiledLogProbabilities& tiles);

// trl/trainer/sft_trainer.py, _chunked_cross_entropy_loss.
FusedHead checkpointed_head(const CheckpointedLoss& loss);

// liger_kernel/chunked_loss/fused_linear_preference.py, LigerFusedLinearPreferenceBase, as it runs without
// torch.compile. The compiled code fuses some of these tensors away.
Tensor liger_preference_loss(const Tensor& hidden, const Tensor& weight, const Tensor& reference_weight);

}  // namespace memplan
