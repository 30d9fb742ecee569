#include "trainers/common/refusals.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model_specs/job/adapted_parameters.hpp"
#include "trainers/common/fsdp.hpp"

namespace memplan {
namespace {

void refuse_for_deepspeed(const Fields& train, const Scenario& scenario, const DeepSpeed& config) {
  const Job& job = scenario.job;
  const bool steps_on_host = bool{config.optimizer_offload};
  if (steps_on_host && !config.forces_cpu_adam && !config.names_optimizer && !is_torch_adamw(job.optimizer)) {
    train.fail(scenario.key_of(Setting::optimizer), "only AdamW is modelled on offloaded state");
  }
  if (config.names_optimizer && job.reference == Reference::copy) {
    train.fail("deepspeed", "its optimizer section would be applied to the reference model too; remove the section");
  }
  if (config.tensor_ranks > 1 &&
      (job.tuning == Tuning::lora || job.reference == Reference::copy || job.is<RewardModelling>())) {
    train.fail("deepspeed", "tensor_parallel is not modelled with adapters, a reference model or a value head");
  }
}

void refuse_for_embedding_adapter(const Fields& train, const Scenario& scenario) {
  const Job& job = scenario.job;
  const char* obstacle = job.zero_stage() == 3 || job.fsdp() ? "ZeRO-3 or FSDP"
                         : job.lora.kernels.embedding        ? "lora_embedding_kernel; set that to false"
                         : job.lora.is_dora                  ? "DoRA"
                                                             : nullptr;
  if (obstacle == nullptr) return;
  train.fail(scenario.key_of(Setting::lora_targets),
             fmt::format("an adapter on the embedding is not modelled with {}", obstacle));
}

void refuse_for_fsdp(const Fields& train, const Scenario& scenario, const Fsdp& fsdp) {
  const Job& job = scenario.job;
  const bool is_torchs =
      is_torch_adamw(job.optimizer) || is_torchao(job.optimizer) || job.optimizer == OptimizerKind::sgd;
  if (!is_torchs && (fsdp.version == 2 || job.tuning != Tuning::lora || job.optimizer == OptimizerKind::adafactor)) {
    train.fail(scenario.key_of(Setting::optimizer), "this optimizer is not modelled on FSDP's shards");
  }
  const bool is_by_size = fsdp.wrapping == Fsdp::Wrapping::by_size;
  if (reenters_outer_unit(job) && (is_by_size || fsdp.group == 1)) {
    throw InputError(
        "FSDP 1: reentrant checkpoints are not modelled unless each layer is wrapped; with sharding they usually fail "
        "in the first backward pass");
  }
  if (is_by_size && job.tuning != Tuning::lora && scenario.model.liger.cross_entropy) {
    throw InputError(
        "min_num_params: Liger's loss is not modelled with wrapping by size; it fails if the head becomes a unit");
  }
  if (fsdp.version == 1) return;
  if (!scenario.stack.behaviour.has_fsdp2) {
    throw InputError("--stack: FSDP 2 needs torch 2.6 and accelerate 1.6; use newer ones, or fsdp_version: 1");
  }
  if (is_by_size) {
    throw InputError("min_num_params: wrapping by size is not modelled for FSDP 2");
  }
}

}  // namespace

void refuse_past_limit(const Sources& sources, const Scenario& scenario) {
  const Count cutoff = scenario.job.cutoff;
  const Count longest = scenario.longest_supported();
  if (std::max(cutoff, sources.tokens.value_or(0)) <= longest) return;
  const std::string where =
      cutoff > longest ? Fields(sources.train).describe(scenario.key_of(Setting::cutoff)) : "--tokens";
  throw InputError(fmt::format("{}: past the limit of {} for this batch size; lower one of them", where, longest));
}

void refuse_flash_attention(const Fields& train, const char* key, const Device& device, const Job& job,
                            const ModelSpec& model) {
  if (!device.has_flash_attention) train.fail(key, device.name + " cannot run FlashAttention-2; use sdpa");
  if (!job.half_precision && model.dtype == DType::fp32) {
    train.fail(key, "FlashAttention-2 does not run in float32; set bf16=true, or use sdpa");
  }
}

void refuse_for_back_end(const Fields& train, const Scenario& scenario) {
  const Job& job = scenario.job;
  if (scenario.cluster.device.platform == Platform::ascend && is_bitsandbytes(job.optimizer)) {
    train.fail(scenario.key_of(Setting::optimizer), "bitsandbytes' optimizers on Ascend are not modelled");
  }
  if (job.lora.start != Lora::Start::at_random && (job.zero_stage() == 3 || scenario.model.quantization.packs())) {
    throw InputError("PEFT cannot start PiSSA from quantized or ZeRO-3 weights; run its preprocessing script first");
  }
  if (scenario.media.audio_tokens > 0 &&
      (!scenario.model.audio || scenario.model.audio->kind != AudioSpec::Kind::whisper)) {
    throw InputError("--audio-seconds: sound is not modelled for " + scenario.model.name);
  }
  if (adapts_embedding(job, scenario.model)) refuse_for_embedding_adapter(train, scenario);
  if (job.fsdp()) refuse_for_fsdp(train, scenario, *job.fsdp());
  if (job.deepspeed()) refuse_for_deepspeed(train, scenario, *job.deepspeed());
}

void refuse_unknown_names(const Fields& train, const char* key, const Scenario& scenario) {
  const ModelSpec& model = scenario.model;
  const bool is_older = !scenario.stack.is_at_least("transformers", {5});
  if (model.uses_remote_code || (is_older && model.experts() != nullptr) ||
      (model.vision && !scenario.stack.is_at_least("transformers", {4, 52}))) {
    train.fail(key,
               "choosing parameters by name is not modelled for remote code, for experts before transformers 5, or "
               "for a vision tower before 4.52");
  }
}

}  // namespace memplan
