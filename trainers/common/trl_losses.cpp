#include "trainers/common/trl_losses.hpp"

namespace memplan {
namespace {

using Softmax = PreferenceLoss::Softmax;
using Shift = PreferenceLoss::Shift;
using Logged = PreferenceLoss::Logged;

constexpr Version kFirstWithTiles{1, 15};

// trl/trainer/utils.py, selective_log_softmax, came in 0.15 and got its Triton kernel in 1.14.
Softmax softmax_of(Version trl) {
  return trl < Version{0, 15} ? Softmax::whole : trl < Version{1, 14} ? Softmax::by_row : Softmax::in_kernel;
}

}  // namespace

ModelLossWithMetrics trl_sft_metrics(Version trl) {
  using enum ModelLossWithMetrics::Entropy;
  if (trl < Version{0, 22}) return {.entropy = none};
  if (trl < Version{0, 23}) return {.entropy = by_sample};
  if (trl < Version{1, 3}) return {.entropy = of_all_logits};
  return {.entropy = trl < Version{1, 14} ? of_shifted_logits : in_kernel, .copies_logits = trl < Version{1, 6}};
}

PreferenceLoss trl_dpo_loss(Version trl) {
  using enum PreferenceLoss::LanguageLoss;
  if (trl >= kFirstWithTiles) return {.tiles = TiledLogProbabilities()};
  if (trl < Version{0, 12}) {
    return {.softmax = Softmax::whole,
            .shift = Shift::view,
            .language_loss = trl < Version{0, 9} ? none : logged,
            .keeps_outputs = true};
  }
  if (trl < Version{0, 29}) {
    return {.softmax = softmax_of(trl),
            .shift = trl < Version{0, 14} ? Shift::view : Shift::none,
            .logged = Logged::halves,
            .wants_hidden_states = trl >= Version{0, 19}};
  }
  return {.softmax = softmax_of(trl),
          .shift = trl < Version{1, 6} ? Shift::copy : Shift::view,
          .logged = Logged::halves,
          .logs_entropy = true,
          .keeps_outputs = true};
}

PreferenceLoss trl_liger_dpo_loss(Version trl) {
  const bool is_rewritten = trl >= Version{0, 29};
  return {.softmax = Softmax::by_pair,
          .shift = is_rewritten ? Shift::copy : Shift::view,
          .wants_hidden_states = !is_rewritten};
}

PreferenceLoss trl_kto_loss(Version trl) {
  if (trl >= kFirstWithTiles) return {.tiles = TiledLogProbabilities(), .scores_mismatches = true};
  return {.softmax = softmax_of(trl),
          .shift = trl >= Version{1, 6} && trl < Version{1, 7} ? Shift::copy : Shift::view,
          .logged = trl < Version{1, 9} ? Logged::sorted : Logged::sorted_and_masked,
          .logs_entropy = trl >= Version{1, 8},
          .keeps_outputs = trl >= Version{1, 6},
          .scores_mismatches = true,
          .keeps_mismatches = trl < Version{0, 17}};
}

// Older trainers call PEFT's prepare_model_for_kbit_training, and then trl/trainer/utils.py,
// peft_module_casting_to_bf16. Those of `sft` and `reward` do neither to weights that FSDP has left on the host.
void prepare_like_trl(Version trl, const Quantization& weights, Job& job) {
  using enum Cast::Of;
  Recipe& recipe = job.recipe;
  const bool is_bf16 = job.half_precision == DType::bf16;
  if (!weights.is_bitsandbytes()) {
    recipe.widens_adapters = job.zero_stage() < 3 || trl < Version{1, 7};
    return;
  }
  if (trl >= (job.is<Dpo>() ? Version{0, 29} : job.is<Kto>() ? Version{1, 4} : Version{0, 26})) {
    if (is_bf16 || trl < Version{1, 20}) recipe.casts_after_adapters = {{trainable, DType::bf16}};
    return;
  }
  const bool is_four_bit = weights.method == Quantization::Method::bnb4;
  if (is_four_bit && job.fsdp() && job.fsdp()->loads_on_host && !job.is<Dpo>() && !job.is<Kto>()) {
    recipe.widens_adapters = false;
    return;
  }
  recipe.casts_before_adapters = {{all, DType::fp32}};
  if (!is_four_bit || !is_bf16) return;
  recipe.casts_after_adapters = {{embeddings, DType::bf16}};
  recipe.autocasts_preference_loss = true;  // DPOTrainer.compute_loss, and KTO's.
  if (!job.is<RewardModelling>()) recipe.casts_after_adapters.push_back({head, DType::bf16});
  if (trl < Version{0, 9}) recipe.casts_after_adapters.push_back({adapters, DType::bf16});
}

void give_score_head(ModelSpec& model, Count labels) {
  model.head = {.labels = labels};
  model.names.head = "score";
}

}  // namespace memplan
