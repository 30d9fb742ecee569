#include "trainers/trl/loss.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/fields.hpp"
#include "trainers/common/trl_losses.hpp"
#include "trainers/trl/release.hpp"

namespace memplan::trl {
namespace {

// kernels/chunked_logprob.py, _addmm_fp32.
TiledLogProbabilities tiles_of(const Sources& sources) {
  return {.widens_tiles =
              sources.hardware.device.platform != Platform::cuda || !sources.stack.is_at_least("torch", {2, 8})};
}

[[noreturn]] void refuse_before_tiles(const Fields& train, const char* key, const Sources& sources) {
  train.fail(key, fmt::format("not modelled for `trl {}` {}; it is from TRL 1.15 on", sources.command,
                              sources.stack.versions.at("trl")));
}

// trainer/sft_trainer.py, SFTTrainer.compute_loss, and trainer/sft_config.py, SFTConfig.__post_init__.
Loss supervised_loss(const Sources& sources, const Job& job) {
  const Release release(sources);
  const Fields train(sources.train);
  const std::string kind = train.choice("loss_type", {"nll", "chunked_nll", "dft"});
  if (release.has_tiled_head()) return tiles_of(sources);
  if (kind == "dft") refuse_before_tiles(train, "loss_type", sources);
  if (kind == "chunked_nll" && (job.uses_liger || !release.since({1, 4}))) {
    train.fail("loss_type", "TRL takes it from 1.4 on, and only without use_liger_kernel");
  }
  if (kind == "chunked_nll" || (!train.has("loss_type") && !job.uses_liger && release.since({1, 7}))) {
    return CheckpointedLoss{.widens_weight = !release.since({1, 13})};
  }
  if (job.uses_liger && release.since({0, 15}) && !release.since({0, 16}) && !train.flag("use_liger")) {
    train.fail("use_liger_kernel", "TRL 0.15 then reads logits that Liger has not made; set use_liger instead");
  }
  return job.uses_liger || !release.since({0, 15}) ? Loss(ModelLoss()) : trl_sft_metrics(release.version);
}

// From 0.25 on, the switch for Liger's kernels also chooses its loss. The key is null if neither does.
const char* key_of_liger_loss(const Fields& train, const Release& release) {
  if (release.has_tiled_head()) return nullptr;
  if (train.flag("use_liger_loss")) return "use_liger_loss";
  return release.since({0, 25}) && train.flag("use_liger_kernel") ? "use_liger_kernel" : nullptr;
}

PreferenceLoss liger_loss(const Sources& sources, const Job& job, const char* key) {
  const Release release(sources);
  const Fields train(sources.train);
  if (job.is<Kto>() || release.since({1, 13})) refuse_before_tiles(train, key, sources);
  if (job.zero_stage() == 3 || job.fsdp() || job.is_padding_free) {
    train.fail(key, "Liger's DPO loss is not modelled under ZeRO-3 or FSDP, or with padding_free");
  }
  if (train.flag("precompute_ref_log_probs")) train.fail(key, "Liger's DPO loss takes no precomputed scores");
  if (job.tuning == Tuning::lora && release.since({0, 29}) && !release.since({1, 8})) {
    train.fail(key, "from 0.29 to 1.7, TRL refuses Liger's DPO loss with use_peft");
  }
  return trl_liger_dpo_loss(release.version);
}

PreferenceLoss dpo_loss(const Sources& sources, const Job& job) {
  const Release release(sources);
  const Fields train(sources.train);
  PreferenceLoss loss = trl_dpo_loss(release.version);
  if (loss.tiles) return loss;
  if (train.flag("use_weighting")) refuse_before_tiles(train, "use_weighting", sources);
  if (train.has("rpo_alpha") || std::ranges::count(train.list("loss_type"), "sft") > 0) {
    if (release.since({0, 29}) || job.is_padding_free) {
      refuse_before_tiles(train, train.has("rpo_alpha") ? "rpo_alpha" : "loss_type", sources);
    }
    loss.language_loss = PreferenceLoss::LanguageLoss::trained;
  }
  loss.policy_caches = loss.reference_caches =
      release.since({0, 12}) && release.caches_without_checkpoints() && !job.checkpoints;
  return loss;
}

PreferenceLoss kto_loss(const Sources& sources, const Job& job) {
  const Release release(sources);
  const Fields train(sources.train);
  PreferenceLoss loss = trl_kto_loss(release.version);
  loss.scores_mismatches = train.choice("loss_type", {"kto", "apo_zero_unpaired"}) == "kto";
  if (loss.scores_mismatches && job.batch == 1) {
    train.fail("per_device_train_batch_size", "KTO pairs each prompt with another's answer, so TRL needs 2 or more");
  }
  // transformers 5 turns the cache off in the config of the model that trains (trainer.py, Trainer.__init__).
  loss.reference_caches = !release.since({1, 14});
  loss.policy_caches = loss.reference_caches && !sources.stack.is_at_least("transformers", {5});
  return loss;
}

Loss preference_loss(const Sources& sources, const Job& job) {
  const Fields train(sources.train);
  if (const char* key = key_of_liger_loss(train, Release(sources))) return liger_loss(sources, job, key);
  PreferenceLoss loss = job.is<Dpo>() ? dpo_loss(sources, job) : kto_loss(sources, job);
  if (loss.tiles) loss.tiles = tiles_of(sources);
  if (!train.flag("precompute_ref_log_probs")) return loss;
  if (job.zero_stage() == 3 || job.fsdp()) train.fail("precompute_ref_log_probs", "not modelled under ZeRO-3 or FSDP");
  if (job.deepspeed() && job.reference != Reference::copy && !Release(sources).since({1, 9})) {
    train.fail(
        "precompute_ref_log_probs",
        "before 1.9, TRL runs the model before DeepSpeed has moved it to the device, which fails; use 1.9 or later");
  }
  loss.precomputes_late = !Release(sources).since(job.is<Dpo>() ? Version{0, 29} : Version{1, 9});
  loss.precomputes_in_autocast = loss.tiles.has_value();
  loss.precomputed_batch =
      train.count("precompute_ref_batch_size", std::max(job.batch, job.eval_batch.value_or(1)), {1, kLargestBatch});
  return loss;
}

}  // namespace

Loss read_loss(const Sources& sources, const Job& job) {
  if (job.is<Supervised>()) return supervised_loss(sources, job);
  return job.is<RewardModelling>() ? SequenceScores() : preference_loss(sources, job);
}

}  // namespace memplan::trl
