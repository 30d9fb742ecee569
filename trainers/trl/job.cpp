#include "trainers/trl/job.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/common/trl_losses.hpp"

namespace memplan::trl {
namespace {

// A list of one name becomes a string, which PEFT takes for a pattern of whole module names.
std::vector<std::string> read_targets(const Fields& train, const ModelSpec& model) {
  constexpr const char* kKey = "lora_target_modules";
  std::vector<std::string> targets = train.list(kKey);
  if (targets == std::vector<std::string>{"all-linear"}) return {};
  const bool is_pattern = targets.size() == 1 || (!targets.empty() && !train.is_list(kKey));
  if (is_pattern) {
    train.fail(
        kKey,
        "PEFT reads a single text as a pattern, which is not modelled; all-linear and lists of two or more names are");
  }
  if (!targets.empty()) return targets;
  const std::string_view usual = model.family->ecosystem.peft_targets;
  if (usual.empty()) {
    train.fail(kKey, fmt::format("missing, and PEFT has no default for {} models; write all-linear, or a list of names",
                                 model.family->type));
  }
  return split(usual, ',');
}

Lora read_lora(const Fields& train, const ModelSpec& model) {
  train.choice("lora_task_type", {"CAUSAL_LM"});
  return {.rank = train.count("lora_r", 16, {1, kLargestRank}),
          .dropout = train.number("lora_dropout", 0.05, 0, 1),
          .targets = read_targets(train, model),
          .whole_modules = train.list("lora_modules_to_save"),
          .is_dora = train.flag("use_dora")};
}

Attention read_attention(const Sources& sources) {
  const Fields train(sources.train);
  const ModelSpec& model = *sources.model;
  constexpr const char* kKey = "attn_implementation";
  if (!train.has(kKey)) return default_attention(sources);
  const auto wanted = choose<Attention>(
      train, kKey, {{"sdpa", Attention::sdpa}, {"eager", Attention::eager}, {"flash_attention_2", Attention::flash}});
  if (!model.offers(wanted)) train.fail(kKey, fmt::format("not modelled for {} models", model.family->type));
  return wanted;
}

Count read_cutoff(const Fields& train) {
  constexpr Range kLength{2, kLongestSample};
  if (train.mentions("max_length") && !train.has("max_length")) {
    train.fail("max_length", "without a limit, any sample may be too long; write the length of the longest");
  }
  const Count cutoff = train.count("max_length", 1024, kLength);
  const bool limits_prompt = train.has("max_prompt_length") || !train.mentions("max_prompt_length");
  if (!limits_prompt || !train.has("max_completion_length")) return cutoff;
  return std::min(cutoff, train.count("max_prompt_length", 512) + train.count("max_completion_length", 0));
}

Loss loss_of(const Job& job) {
  // trainer/dpo_trainer.py, DPOTrainer.concatenated_forward, and trainer/utils.py, selective_log_softmax.
  if (job.is<Dpo>()) return trl_dpo_loss({0, 24});
  // trainer/sft_trainer.py, SFTTrainer.compute_loss, and trainer/utils.py, entropy_from_logits.
  return job.uses_liger ? Loss(ModelLoss()) : ModelLossWithMetrics();
}

Recipe recipe_for(const Fields& train, const Job& job) {
  return {
      // scripts/sft.py and dpo.py, main, name no device.
      .loads_on_host = true,
      // trainer/dpo_trainer.py, DPOTrainer.__init__, only puts the reference model in evaluation mode.
      .freezes_reference = false,
      // trainer/dpo_trainer.py, DPOTrainer.__init__, calls `disable_dropout_in_model`.
      .adapters_drop_out = !job.is<Dpo>() || !train.flag("disable_dropout", true),
      // trainer/dpo_trainer.py, DPOTrainer.compute_ref_log_probs.
      .reference_bypasses_ddp = true,
      // trainer/sft_trainer.py, DataCollatorForLanguageModeling.torch_call.
      .padding_multiple = train.count("pad_to_multiple_of", 1, {1, 1 << 14}),
      .loss = loss_of(job),
  };
}

}  // namespace

Job read_job(const Sources& sources, Warnings& warnings) {
  const Fields train(sources.train);
  const bool is_dpo = sources.command == "dpo";
  Job job{.objective = is_dpo ? Objective(Dpo()) : Supervised(),
          .tuning = train.flag("use_peft") ? Tuning::lora : Tuning::full};
  if (job.tuning == Tuning::lora) job.lora = read_lora(train, *sources.model);
  // scripts/dpo.py, main, loads a second copy unless there are adapters to turn off.
  if (is_dpo) job.reference = job.tuning == Tuning::lora ? Reference::adapters_off : Reference::copy;
  job.half_precision = read_half_precision(train, sources.hardware.device, true);
  job.attention = read_attention(sources);
  job.uses_liger = train.flag("use_liger_kernel");
  job.uses_linear_attention_kernels = sources.model->delta_rule() != nullptr &&
                                      sources.stack.behaviour.has_linear_attention_kernels &&
                                      sources.hardware.device.platform == Platform::cuda;
  job.checkpoints = train.flag("gradient_checkpointing", true);
  const bool reenters = asks_for_reentry(train).value_or(sources.stack.behaviour.checkpoints_reenter_by_default);
  job.checkpointing = reenters ? Checkpointing::reentrant : Checkpointing::non_reentrant;
  job.cutoff = read_cutoff(train);
  read_batches(train, job, warnings);
  read_loop(sources, job);
  // transformers/trainer.py, Trainer._wrap_model, cannot see that a PEFT model is checkpointed.
  job.parallelism = read_ddp(train, job.tuning == Tuning::lora || !job.checkpoints);
  job.recipe = recipe_for(train, job);
  return job;
}

}  // namespace memplan::trl
