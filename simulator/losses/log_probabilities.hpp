#pragma once

#include "model_specs/job/losses.hpp"
#include "simulator/tensors/tensor.hpp"

// What TRL's trainers work out from logits.

namespace memplan {

Tensor without_last_token(const Tensor& sequences);  // a view

// trl/trainer/utils.py, selective_log_softmax, with the labels' log-probabilities summed.
Tensor selective_log_softmax(const Tensor& logits);

// trl/trainer/utils.py, entropy_from_logits, outside autograd.
void measure_entropy(const Tensor& logits, Count rows_at_once = 128);

// trl/trainer/sft_trainer.py, SFTTrainer.compute_loss, once the model has run.
void measure_entropy_and_accuracy(const ModelLossWithMetrics& loss, const Tensor& logits);

}  // namespace memplan
