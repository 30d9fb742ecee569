#pragma once

#include "model_specs/families/model.hpp"
#include "model_specs/job/job.hpp"
#include "model_specs/versions/version.hpp"

// What each release of TRL's trainers computes when no setting changes it. Other trainers build on these classes too.

namespace memplan {

// trl/trainer/sft_trainer.py, SFTTrainer.compute_loss, from 0.15 to 1.14 and where the logits exist.
ModelLossWithMetrics trl_sft_metrics(Version trl);

// trl/trainer/dpo_trainer.py, DPOTrainer. From 0.12 to 0.17 it leaves the KV cache to the model's config.
PreferenceLoss trl_dpo_loss(Version trl);
// The same with Liger's loss, from 0.19 to 1.12.
PreferenceLoss trl_liger_dpo_loss(Version trl);

// trl/trainer/kto_trainer.py, KTOTrainer. Before 1.14 it leaves the KV cache to the model's config.
PreferenceLoss trl_kto_loss(Version trl);

// What the trainer of the job's objective does to the dtypes as it adds the adapters. The job has to have its back end.
void prepare_like_trl(Version trl, const Quantization& weights, Job& job);

// transformers' `*ForSequenceClassification`, which goes with the loss `SequenceScores`.
void give_score_head(ModelSpec& model, Count labels = 1);

}  // namespace memplan
