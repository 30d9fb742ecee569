#include "trainers/trl/job.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/activation_offload.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/scenario.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/trl/loading.hpp"
#include "trainers/trl/loss.hpp"
#include "trainers/trl/release.hpp"

namespace memplan::trl {
namespace {

Objective objective_of(const Release& release) {
  if (release.is("sft")) return Supervised();
  if (release.is("dpo")) return Dpo();
  return release.is("kto") ? Objective(Kto()) : RewardModelling();
}

// trainer/model_config.py, ModelConfig.__post_init__. A list of one name becomes a string, which PEFT takes for a
// pattern of whole module names. From 1.17 on, a plain name stays a list.
void read_targets(const Sources& sources, Lora& lora) {
  constexpr const char* kKey = "lora_target_modules";
  const Fields train(sources.train);
  const Family& family = *sources.model->family;
  if (!train.is_active(kKey)) {
    if (family.ecosystem.peft_targets.empty()) {
      train.fail(kKey,
                 fmt::format("missing, and PEFT has no default for {} models; write all-linear, or a list of names",
                             family.type));
    }
    lora.targets = split(family.ecosystem.peft_targets, ',');
    return;
  }
  lora.targets = train.is_list(kKey) ? train.list(kKey) : std::vector{train.text(kKey)};
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.';
  };
  const std::string first = lora.targets.front();
  if (lora.targets.size() > 1 || (Release(sources).since({1, 17}) && std::ranges::all_of(first, is_plain))) return;
  lora.targets.clear();
  lora.passes_all_linear = first == "all-linear";
  if (!lora.passes_all_linear) lora.pattern = first;
}

Lora read_lora(const Sources& sources, const Job& job) {
  const Fields train(sources.train);
  Lora lora{.rank = train.count("lora_r", 16, {1, kLargestRank}),
            .dropout = train.number("lora_dropout", 0.05, 0, 1),
            .whole_modules = train.list("lora_modules_to_save"),
            .is_dora = train.flag("use_dora")};
  read_targets(sources, lora);
  lora.parameters = train.list("lora_target_parameters");
  // PEFT's peft_model.py: PeftModelForSequenceClassification trains a copy of the head, and PeftModelForCausalLM needs
  // a model that generates.
  const char* task = job.is<RewardModelling>() ? "SEQ_CLS" : "CAUSAL_LM";
  if (train.text("lora_task_type", "CAUSAL_LM") != task) {
    train.fail("lora_task_type", fmt::format("`trl {}` needs {} here", sources.command, task));
  }
  if (job.is<RewardModelling>()) lora.whole_modules.emplace_back("score");
  return lora;
}

Attention read_attention(const Sources& sources) {
  const Document arguments = loading_arguments(sources);
  const Fields given(arguments);
  const ModelSpec& model = *sources.model;
  constexpr const char* kKey = "attn_implementation";
  if (!given.has(kKey)) return default_attention(sources);
  // The Hub's builds of FlashAttention-2 allocate what flash-attn's do.
  const auto wanted = choose<Attention>(given, kKey,
                                        {{"sdpa", Attention::sdpa},
                                         {"eager", Attention::eager},
                                         {"flash_attention_2", Attention::flash},
                                         {"kernels-community/flash-attn", Attention::flash},
                                         {"kernels-community/flash-attn2", Attention::flash}});
  if (!model.offers(wanted)) given.fail(kKey, fmt::format("not modelled for {} models", model.family->type));
  return wanted;
}

// Empty where nothing limits a sample.
std::optional<Count> read_limit(const Fields& train, const Release& release) {
  std::optional<Count> limit;
  const bool is_old = !release.since({0, 14}) && !release.is("sft");
  if (train.has("max_length")) {
    limit = train.count("max_length", 0, {2, kLongestSample});
  } else if (!train.mentions("max_length") && !(is_old && release.is("dpo") && release.since({0, 12}))) {
    limit = is_old ? 512 : 1024;
  }
  const bool limits_prompt =
      train.has("max_prompt_length") || (!train.mentions("max_prompt_length") && !is_old && !release.since({0, 28}));
  if (!release.is("dpo") || !release.since({0, 12}) || !limits_prompt || !train.has("max_completion_length")) {
    return limit;
  }
  const Range part{1, kLongestSample};
  return std::min(limit.value_or(kLongestSample),
                  train.count("max_prompt_length", 512, part) + train.count("max_completion_length", 0, part));
}

Count read_cutoff(const Sources& sources) {
  const Fields train(sources.train);
  if (const std::optional<Count> limit = read_limit(train, Release(sources))) return *limit;
  if (sources.tokens && !train.flag("packing")) return *sources.tokens;
  train.fail("max_length", "without a limit, any sample may be too long; write the length of the longest");
}

// trainer/sft_trainer.py, SFTTrainer.__init__, and DataCollatorForLanguageModeling.torch_call. Samples that are packed
// best-fit keep their own positions. Their rows are joined into one until 1.20, and after that for linear attention.
void read_packing(const Sources& sources, Job& job) {
  const Release release(sources);
  const Fields train(sources.train);
  job.is_padding_free = train.flag("padding_free") && (job.is<Supervised>() || !release.since({0, 29}));
  job.packs = train.flag("packing");
  const bool keeps_positions =
      job.packs && release.since({0, 19}) &&
      train.choice("packing_strategy", {"bfd", "ffd", "bfd_split", "bfd-requeue", "wrapped"}) != "wrapped";
  if (keeps_positions && (!release.since({1, 20}) || sources.model->delta_rule() != nullptr)) {
    job.is_padding_free = true;
  }
  job.separates_packed = keeps_positions && !job.is_padding_free && job.attention == Attention::flash;
  job.recipe.masks_packed_rows = keeps_positions && !job.is_padding_free && !job.separates_packed;
  if (job.eval_batch && job.packs && !job.is_padding_free && !train.flag("eval_packing", true)) {
    train.fail("eval_packing", "evaluating on padded samples while training packs them is not modelled");
  }
}

// trainer/*_trainer.py, __init__. transformers 4 reenters unless it is told not to.
void read_checkpointing(const Sources& sources, Job& job) {
  const Release release(sources);
  const Fields train(sources.train);
  // models/utils.py, prepare_peft_model, leaves the checkpoints of a quantized model to PEFT, which reenters.
  const bool is_left_to_peft = (train.flag("load_in_4bit") || train.flag("load_in_8bit")) && !job.is<Dpo>() &&
                               !job.is<Kto>() && !release.since({0, 26});
  const bool by_default =
      is_left_to_peft || (!release.avoids_reentry() && sources.stack.behaviour.checkpoints_reenter_by_default);
  const bool needs_reentry = job.tuning == Tuning::lora && job.zero_stage() == 3 && release.reenters_under_zero3() &&
                             !(release.since({1, 20}) && sources.stack.is_at_least("deepspeed", {0, 19, 3}));
  const bool reenters = asks_for_reentry(train).value_or(by_default) || needs_reentry;
  job.checkpointing = reenters ? Checkpointing::reentrant : Checkpointing::non_reentrant;
}

// trainer/*_config.py, __post_init__: cuDNN's attention, which Hopper and Blackwell have, plans anew for each length.
Count read_padding_multiple(const Sources& sources, const Job& job) {
  constexpr const char* kKey = "pad_to_multiple_of";
  const Fields train(sources.train);
  if (train.is_auto(kKey) || (!train.mentions(kKey) && Release(sources).since({1, 16}))) {
    const Device& device = sources.hardware.device;
    const bool has_cudnn =
        device.platform == Platform::cuda && device.compute_capability >= 90 && device.compute_capability < 110;
    return has_cudnn && job.attention == Attention::sdpa ? 128 : 1;
  }
  return train.is_active(kKey) ? train.count(kKey, 1, {1, 1 << 14}) : 1;
}

// Only the families with a softmax router have a coefficient of their own, which is never 0 by default.
bool adds_balancing_loss(const Sources& sources) {
  const ExpertsSpec* experts = sources.model->experts();
  if (experts == nullptr || !Release(sources).balances_experts()) return false;
  const bool has_own =
      experts->router == ExpertsSpec::Router::softmax || experts->router == ExpertsSpec::Router::biased;
  return Fields(sources.train).number("router_aux_loss_coef", has_own ? 1 : 0, 0, 1e9) > 0;
}

// The scripts load a second model unless there are adapters to turn off. So do the later trainers, unless the scores
// are precomputed.
Reference reference_of(const Sources& sources, const Job& job) {
  const Release release(sources);
  if (!job.is<Dpo>() && !job.is<Kto>()) return Reference::none;
  if (release.always_copies_reference()) return Reference::copy;
  if (job.tuning == Tuning::lora) return Reference::adapters_off;
  const bool needs_none = Fields(sources.train).flag("precompute_ref_log_probs") && release.since({1, 2});
  return needs_none ? Reference::none : Reference::copy;
}

void fill_recipe(const Sources& sources, Job& job) {
  Recipe& recipe = job.recipe;
  // trainer/dpo_trainer.py, DPOTrainer.__init__, only puts the reference model in evaluation mode.
  recipe.freezes_reference = false;
  recipe.fsdp_shards_reference = Release(sources).fsdp_shards_reference();
  recipe.keeps_kv_cache = Release(sources).caches_without_checkpoints();
  // All trainers but that of `sft` call `disable_dropout_in_model`.
  recipe.adapters_drop_out = job.is<Supervised>() || !Fields(sources.train).flag("disable_dropout", true);
  // trainer/dpo_trainer.py, DPOTrainer.compute_ref_log_probs.
  recipe.reference_bypasses_ddp = true;
  recipe.padding_multiple = read_padding_multiple(sources, job);
  recipe.flattens_packed_rows = true;
  recipe.loss = read_loss(sources, job);
}

// transformers/trainer.py, Trainer._wrap_model, cannot see that a PEFT model is checkpointed. From 1.16 on, TRL expects
// that a vision tower may get no gradient.
bool finds_unused_by_default(const Sources& sources, const Job& job) {
  const bool expects_idle_tower = sources.model->vision && Release(sources).since({1, 16}) &&
                                  !asks_for_reentry(Fields(sources.train)).value_or(false);
  return job.tuning == Tuning::lora || !job.checkpoints || expects_idle_tower;
}

}  // namespace

void read_job(const Sources& sources, Scenario& scenario) {
  const Release release(sources);
  const Fields train(sources.train);
  Job& job = scenario.job;
  job.objective = objective_of(release);
  job.tuning = train.flag("use_peft") ? Tuning::lora : Tuning::full;
  if (job.tuning == Tuning::lora) job.lora = read_lora(sources, job);
  job.frozen = {.tower = false, .projector = false};
  job.reference = reference_of(sources, job);
  job.half_precision = read_half_precision(train, sources.hardware.device, release.defaults_to_bf16());
  job.attention = read_attention(sources);
  job.uses_liger = train.flag("use_liger_kernel") || train.flag("use_liger");
  job.uses_linear_attention_kernels = sources.model->delta_rule() != nullptr &&
                                      sources.stack.behaviour.has_linear_attention_kernels &&
                                      sources.hardware.device.platform == Platform::cuda;
  job.adds_balancing_loss = adds_balancing_loss(sources);
  job.checkpoints = train.flag("gradient_checkpointing", release.checkpoints_by_default());
  if (train.flag("activation_offloading")) job.activation_offload = activation_offload_of_trl(release.version);
  job.cutoff = read_cutoff(sources);
  read_batches(train, job, scenario.warnings);
  read_packing(sources, job);
  read_loop(sources, job);
  job.parallelism = read_ddp(train, finds_unused_by_default(sources, job));
  read_deepspeed_or_fsdp(sources, scenario);
  read_checkpointing(sources, job);
  fill_recipe(sources, job);
}

}  // namespace memplan::trl
