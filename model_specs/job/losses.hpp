#pragma once

#include <optional>

#include "support/units.hpp"

// The losses that TRL's trainers compute, and other trainers inherit. trainers/common/trl_losses.hpp chooses among
// them.

namespace memplan {

// The model's own loss, and then the accuracy of the logits and their entropy, which are logged.
struct ModelLossWithMetrics {
  enum class Entropy { none, by_sample, of_all_logits, of_shifted_logits, in_kernel };

  Entropy entropy = Entropy::of_all_logits;
  bool copies_logits = true;  // to shift them against the labels
};

// The labels' log-probabilities, from one tile of the logits at a time. Backward makes each tile again.
struct TiledLogProbabilities {
  bool widens_tiles = false;  // for the gradients' products, where PyTorch cannot add those into fp32
};

// The next-token loss of a few rows at a time, each chunk under a checkpoint.
struct CheckpointedLoss {
  bool widens_weight = true;  // Each chunk casts the head's weight to fp32.
};

// DPO or KTO: each sequence's log-probability under the policy and under the reference.
struct PreferenceLoss {
  // `by_pair` is Liger's loss, which takes both models' hidden states and works out the gradients at once.
  enum class Softmax { whole, by_row, in_kernel, by_pair };
  enum class Shift { none, view, copy };  // of the logits against the labels
  // The copies of the logits that are made to log their means: of the chosen and the rejected half in turn, or of all
  // sorted by their tags, and perhaps of those again without the prompts.
  enum class Logged { nothing, halves, sorted, sorted_and_masked };
  enum class LanguageLoss { none, logged, trained };  // of the chosen answers

  std::optional<TiledLogProbabilities> tiles;  // With these no logits exist, and the next seven fields do not apply.
  Softmax softmax = Softmax::by_row;
  Shift shift = Shift::none;
  Logged logged = Logged::nothing;
  LanguageLoss language_loss = LanguageLoss::none;
  bool logs_entropy = false;
  bool keeps_outputs = false;        // of both models, until the loss is done; only the policy's are then logged
  bool wants_hidden_states = false;  // of every layer

  bool scores_mismatches = false;  // KTO first scores each prompt with another's answer.
  bool keeps_mismatches = false;   // Their logits outlive the pass that follows.
  bool policy_caches = false;      // Nothing turns its KV cache off, unless checkpointing does.
  bool reference_caches = false;
  Count precomputed_batch = 0;           // If set, the reference scores all samples beforehand, so many at a time.
  bool precomputes_in_autocast = false;  // The policy has none of its own until accelerate has prepared it.
  bool precomputes_late = false;         // Those of evaluation are scored only once that begins.
};

// A head with one output has taken the place of the vocabulary's, and scores each sequence.
struct SequenceScores {};

}  // namespace memplan
