#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "model_specs/families/dtype.hpp"
#include "model_specs/job/losses.hpp"
#include "support/units.hpp"

namespace memplan {

// The loss that the model returns when it is given labels.
struct ModelLoss {};

// The sum of each sequence's log-probabilities, from one log-softmax over all fp32 logits.
struct SequenceLogProbabilities {
  bool passes_labels = false;      // The model then computes a loss of its own, which is dropped.
  bool scores_mismatches = false;  // KTO also scores each prompt with another's answer.
};

// A value head's score of each sequence.
struct SequenceValues {};

// Each token's cross-entropy, which the trainer works out from the logits so that it can weigh or gather them.
struct TokenLosses {
  bool widens = true;              // the logits to fp32
  Count rows_at_once = 0;          // If set, it takes so many at a time, and backward takes them again.
  bool overwrites_logits = false;  // with those rows' gradients
  bool copies_labelled = false;    // The labelled rows are copied, to weigh them by their entropy.
};

// The next-token loss, and each token's divergence from a reference model.
struct AnchoredLoss {};

// The next-token loss from Cut Cross-Entropy's kernel, which takes the place of the head.
struct CutCrossEntropy {
  bool sums_in_fp32 = false;  // the head's gradient
};

using Loss =
    std::variant<ModelLoss, CutCrossEntropy, ModelLossWithMetrics, SequenceLogProbabilities, SequenceValues,
                 TiledLogProbabilities, CheckpointedLoss, PreferenceLoss, SequenceScores, TokenLosses, AnchoredLoss>;

// Whether the model's forward pass reads the head's weight, and does not call the head.
inline bool fuses_head(const Loss& loss) {
  const auto* preference = std::get_if<PreferenceLoss>(&loss);
  return std::holds_alternative<CutCrossEntropy>(loss) || std::holds_alternative<TiledLogProbabilities>(loss) ||
         std::holds_alternative<CheckpointedLoss>(loss) || (preference != nullptr && preference->tiles);
}

// A change of dtype that a trainer makes to a part of the loaded model. Quantized weights stay as they are.
struct Cast {
  enum class Of { all, all_but_embeddings_and_head, norms, embeddings, head, routers, adapters, trainable };

  Of part;
  DType dtype;
};

// What a trainer does with a vision tower, if it treats that apart from the decoder.
struct TowerHabits {
  bool checkpoints = false;
  bool input_requires_grad = false;
  bool runs_ahead = false;  // The trainer calls it and the embeddings itself, outside the model's autocast.
};

// What a trainer's code does and its settings do not say, as data. Each trainer's recipe.cpp names its sources.
struct Recipe {
  // Loading.
  bool loads_on_host = false;  // Each rank then builds the whole model in RAM, and the engine moves it to the device.
  bool drops_idle_weights = false;  // once they are loaded
  bool widens_trainable = false;    // What trains is cast to fp32 once it is loaded.
  bool widens_adapters = true;      // PEFT's `autocast_adapter_dtype`. If not, they take the dtype of their base layer.
  bool redraws_adapters = false;    // Each first matrix is drawn again on the host, and copied over.
  // PEFT's k-bit preparation (utils/other.py, prepare_model_for_kbit_training) casts `all` to fp32 before the adapters.
  std::vector<Cast> casts_before_adapters;
  std::vector<Cast> casts_after_adapters;
  bool freezes_reference = true;  // If not, autocast keeps its copies of a reference model's fp32 weights too.
  bool fsdp_shards_reference = true;
  bool reference_loads_on_device = false;  // under FSDP, wherever the policy loads
  bool loads_spare_reference = false;      // It lies unused beside the policy while the real one loads.
  bool gathers_to_count = false;  // Under ZeRO-3 it gathers each parameter in turn, before the engine is built.
  bool embeddings_require_gradients = false;  // Their output does, with or without checkpointing.

  // Gradient checkpointing.
  bool checkpoints_frozen_layers = true;
  bool checkpoints_require_input_gradients = false;  // of each layer that trains
  bool checkpoints_require_mask_gradients = false;   // of a float attention mask too
  bool reference_ends_reentry = false;  // After the reference's first pass, the checkpoints are no longer reentrant.
  bool backward_reaches_embeddings = true;  // even through frozen layers

  // Kernels.
  bool offers_liger = true;
  bool keeps_kv_cache = false;             // in training, where checkpointing does not turn it off
  bool evaluation_keeps_kv_cache = false;  // even with checkpointing
  bool fuses_delta_convolution = false;    // under FlashAttention-2, in a vision-language model
  bool flattens_3d_positions = false;      // before FlashAttention-2 sees them
  bool marks_experts_as_leaves = false;    // for ZeRO-3
  bool adapters_drop_out = true;
  bool reference_bypasses_ddp = false;     // The pass with the adapters off calls the model inside the wrapper.
  bool autocasts_preference_loss = false;  // Autocast then keeps its copies of the weights until the loss is done.
  bool selects_states = false;             // The head gets a copy of those hidden states whose tokens have labels.
  std::optional<TowerHabits> tower;

  // Collation.
  Count padding_multiple = 1;
  DType input_dtype = DType::fp32;    // of pixels, and of a mask that the collator makes
  bool flattens_packed_rows = false;  // It then drops their padding under FlashAttention-2.
  bool holds_next_batch = true;       // on the host, as accelerate's loader and any loader's workers do
  bool masks_packed_rows = false;     // Attention then gets a mask for each, however full it is.

  Loss loss;
};

}  // namespace memplan
