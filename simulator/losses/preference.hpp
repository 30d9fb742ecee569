#pragma once

#include "model_specs/job/job.hpp"
#include "simulator/models/predictor.hpp"

// trl/trainer/dpo_trainer.py and kto_trainer.py. Without a `reference`, the policy stands in with its adapters off.

namespace memplan {

// DPOTrainer.compute_loss and KTOTrainer.compute_loss.
Tensor compute_preference_loss(const PreferenceLoss& loss, const Job& job, Predictor& policy, Predictor* reference,
                               Batch batch);

// One batch of `compute_ref_log_probs`, before training.
void precompute_reference(PreferenceLoss loss, Predictor& policy, Predictor* reference, Batch batch);

}  // namespace memplan
