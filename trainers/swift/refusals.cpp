#include "trainers/swift/refusals.hpp"

#include <fmt/format.h>

#include "support/fields.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/swift/families.hpp"
#include "trainers/swift/job.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

using Method = Quantization::Method;

void refuse_for_quantization(const Fields& train, const Scenario& scenario) {
  const Quantization& weights = scenario.model.quantization;
  const Job& job = scenario.job;
  const char* key = weights.is_bitsandbytes() ? "quant_method" : "model";
  if (weights.method == Method::dequantized && !has_habit("widened", scenario.model)) {
    train.fail(key, "training on FP8 weights is not modelled");
  }
  if (!weights.packs()) return;
  if (job.tuning == Tuning::full) train.fail("tuner_type", "quantized weights train only through adapters; use lora");
  if (scenario.cluster.device.platform == Platform::ascend) {
    train.fail(key, "quantized weights on Ascend are not modelled");
  }
  if (job.zero_stage() != 3 && job.fsdp() == nullptr) return;
  if (weights.method != Method::bnb4 || (job.fsdp() != nullptr && job.fsdp()->version == 2)) {
    train.fail(key, "of quantized weights, only bitsandbytes' 4 bits are modelled under ZeRO-3 and FSDP 1");
  }
  if (train.text("bnb_4bit_quant_storage") != name_of(scenario.model.dtype)) {
    train.fail("bnb_4bit_quant_storage",
               fmt::format("ZeRO-3 and FSDP shard 4-bit weights only in the dtype of the others; set it to {}",
                           name_of(scenario.model.dtype)));
  }
}

void refuse_for_liger(const Fields& train, const Scenario& scenario) {
  const ModelSpec& model = scenario.model;
  if (!scenario.stack.behaviour.liger_knows_model) {
    train.fail("use_liger_kernel", fmt::format("Liger's kernels for {} models are not modelled", model.family->type));
  }
  if (model.head.labels > 0) {
    train.fail("use_liger_kernel", "Liger gives a classifier a forward pass that needs lm_head");
  }
  if (scenario.job.is<Kto>()) train.fail("use_liger_kernel", "Liger's loss for KTO is not modelled");
}

void refuse_for_model(const Fields& train, const Scenario& scenario) {
  const ModelSpec& model = scenario.model;
  const Job& job = scenario.job;
  if (model.declared.has_remote_code && !model.uses_remote_code) {
    train.fail("model",
               "ms-swift runs the code that this checkpoint brings in place of transformers', which is not modelled");
  }
  if (model.head.labels > 0 && model.uses_remote_code) {
    train.fail(job.is<RewardModelling>() ? "rlhf_type" : "task_type",
               "a classifier or a reward model with remote code is not modelled");
  }
  if (model.vision && model.vision->has_fixed_size() && job.is_padding_free) {
    train.fail(job.packs ? "packing" : "padding_free", "ms-swift's template for this model refuses it");
  }
  if (model.experts() != nullptr && train.has("experts_impl")) {
    const bool is_grouped = scenario.stack.behaviour.experts == ExpertsAre::grouped;
    train.choice("experts_impl", {is_grouped ? "grouped_mm" : "eager"});
  }
  const bool has_leaves = job.recipe.marks_experts_as_leaves || scenario.stack.behaviour.lists_experts_as_leaves;
  if (job.zero_stage() == 3 && model.experts() != nullptr && !has_leaves) {
    train.fail("deepspeed",
               "neither this ms-swift nor this DeepSpeed tells ZeRO-3 to gather this model's experts together, so it "
               "hangs; use zero2");
  }
}

}  // namespace

void refuse_inputs(const Sources& sources) {
  if (!Release(sources.stack).since({3})) {
    throw InputError(
        fmt::format("--stack {}={}: releases before 3.0 have other keys and defaults, and are not modelled", kPackage,
                    sources.stack.versions.at(kPackage)));
  }
  const Fields train(sources.train);
  train.choice("optimizer", {"default", "lorap", "multimodal"});
  train.choice("truncation_strategy", {"delete", "left", "right", "split"});
  for (const std::string& callback : train.list("callbacks")) {
    if (callback != "early_stop" && callback != "perf_log") train.fail("callbacks", callback + " is not modelled");
  }
}

void refuse_combinations(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  if (job.attention == Attention::flash) {
    refuse_flash_attention(train, "attn_impl", scenario.cluster.device, job, model);
  }
  if (job.half_precision == DType::fp16 && job.data_parallel() != nullptr && job.tuning == Tuning::full &&
      model.dtype != DType::fp32) {
    train.fail("torch_dtype",
               "PyTorch cannot unscale the gradients of 16-bit weights; use bfloat16 or float32, or DeepSpeed");
  }
  // The tower that trains is widened, and runs outside autocast.
  if (job.lora.trains_tower_whole && model.dtype == DType::fp16 && job.attention == Attention::flash &&
      job.deepspeed() == nullptr && job.recipe.tower && job.recipe.tower->runs_ahead) {
    train.fail("attn_impl",
               "with lora_llm and float16, FlashAttention fails on the tower's float32 weights; use sdpa or bfloat16");
  }
  if (train.has("ref_model") && job.reference != Reference::copy) {
    train.fail("ref_model", "ms-swift takes it only for DPO and KTO with tuner_type: full");
  }
  if (job.ranks_per_model() > 1) train.fail("deepspeed", "tensor_parallel is not modelled under ms-swift");
  // sequence_parallel/sequence_parallel.py, _prepare_flash_attn.
  if (job.sequence.ranks() > 1 && job.attention == Attention::eager) {
    train.fail("attn_impl", "ms-swift splits a sequence only under sdpa or flash_attn");
  }
  if (job.sequence.ranks() > 1 && train.flag("use_logits_to_keep")) {
    train.fail("use_logits_to_keep", "ms-swift refuses it with sequence_parallel_size");
  }
  if (job.fsdp() != nullptr && (job.lora.is_dora || !job.lora.whole_modules.empty() || job.lora.trains_tower_whole)) {
    throw InputError(
        "FSDP is not modelled under ms-swift with use_dora, modules_to_save, lora_llm or the adapters of a classifier");
  }
  if (job.lora.trains_tower_whole && model.quantization.packs()) {
    train.fail("tuner_type", "not modelled with quantized weights");
  }
  if (!job.choices.empty()) refuse_unknown_names(train, kFrozenNames, scenario);
  refuse_for_model(train, scenario);
  refuse_for_quantization(train, scenario);
  if (job.uses_liger) refuse_for_liger(train, scenario);
  refuse_for_back_end(train, scenario);
}

}  // namespace memplan::swift
