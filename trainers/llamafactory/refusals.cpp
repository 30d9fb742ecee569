#include "trainers/llamafactory/refusals.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/fields.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/llamafactory/job.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

using Method = Quantization::Method;

void refuse_for_quantization(const Fields& train, const Scenario& scenario) {
  const Quantization& weights = scenario.model.quantization;
  const Job& job = scenario.job;
  const char* key = weights.is_bitsandbytes() && !weights.is_in_checkpoint ? "quantization_bit" : "model_name_or_path";
  if (weights.method == Method::dequantized && !Release(scenario.stack).dequantizes_checkpoints()) {
    train.fail(key, "FP8 and MXFP4 weights are modelled from LLaMA-Factory 0.9.4, which widens them as they load");
  }
  if (!weights.packs()) return;
  if (job.tuning == Tuning::full || job.tuning == Tuning::freeze) {
    train.fail("finetuning_type", "LLaMA-Factory trains quantized weights only through adapters; use lora");
  }
  if (job.zero_stage() == 3 && (weights.method != Method::bnb4 || weights.is_in_checkpoint)) {
    train.fail(key, "LLaMA-Factory refuses quantized weights under ZeRO-3, but for quantization_bit: 4; use stage 2");
  }
  if (job.lora.is_dora && (!weights.is_bitsandbytes() || Release(scenario.stack).refuses_quantized_dora())) {
    train.fail("use_dora", "LLaMA-Factory refuses it on quantized weights");
  }
  if (!job.is<Chat>() && train.has("quantization_device_map")) {
    train.fail("quantization_device_map", "LLaMA-Factory refuses it in training");
  }
}

void refuse_for_ascend(const Fields& train, const Scenario& scenario) {
  const Job& job = scenario.job;
  if (scenario.model.quantization.packs()) {
    train.fail(train.is_active("quantization_bit") ? "quantization_bit" : "model_name_or_path",
               "quantized weights on Ascend are not modelled");
  }
  if (job.checkpoints && job.checkpointing == Checkpointing::offloaded) {
    train.fail("use_unsloth_gc", "LLaMA-Factory's code for it names the cuda device, so it does not run on an NPU");
  }
}

void refuse_for_chat(const Fields& train, const Scenario& scenario) {
  if (scenario.job.deepspeed()) {
    train.fail("deepspeed", "does nothing in a chat; if this job trains, add do_train: true");
  }
  if (scenario.cluster.nodes > 1 && std::get<Chat>(scenario.job.objective).task != Chat::Task::prediction) {
    throw InputError("--nodes: one process cannot spread a model over several nodes");
  }
}

void refuse_for_batches(const Fields& train, const Scenario& scenario) {
  const Job& job = scenario.job;
  if (job.recipe.flattens_packed_rows && std::max(job.batch, job.eval_batch.value_or(1)) > 1) {
    train.fail(job.batch > 1 ? "per_device_train_batch_size" : "per_device_eval_batch_size",
               "LLaMA-Factory takes one row at a time with neat_packing and fa2; set it to 1");
  }

  if (job.is<RewardModelling>() && job.reloads_best) {
    train.fail("load_best_model_at_end", "LLaMA-Factory refuses it for a reward model");
  }
}

void refuse_for_deepspeed(const Sources& sources, const Scenario& scenario, const Document& config) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  if (is_pure_bf16(train, job) && job.zero_stage() == 3) {
    Fields(config).section("zero_optimization").fail("stage", "LLaMA-Factory refuses it with pure_bf16; use stage 2");
  }
  if (is_pure_bf16(train, job) && !job.half_precision) {
    Fields(config).fail("bf16", "pure_bf16 alone leaves DeepSpeed in float32, which is not modelled");
  }
  // model/model_utils/moe.py, add_z3_leaf_module, looks for the class as the checkpoint's remote code spells it.
  if (job.zero_stage() == 3 && std::string_view(scenario.model.names.experts_class) == "DeepseekV2Moe") {
    train.fail("deepspeed",
               "under ZeRO-3, LLaMA-Factory does not find the experts of transformers' DeepSeek-V2; use stage 2");
  }
}

void refuse_for_fsdp(const Fields& train, const Scenario& scenario, const Fsdp& fsdp) {
  const Job& job = scenario.job;
  const Quantization& weights = scenario.model.quantization;

  if (job.is<RewardModelling>() || job.is<Chat>()) {
    train.fail("stage", "a reward model or a chat under FSDP is not modelled");
  }
  if (weights.packs() && (weights.method != Method::bnb4 || weights.is_in_checkpoint || fsdp.version == 2)) {
    train.fail(weights.is_bitsandbytes() ? "quantization_bit" : "model_name_or_path",
               "of quantized weights, only quantization_bit: 4 under FSDP 1 is modelled");
  }
  if (job.lora.is_dora || !job.lora.whole_modules.empty() || job.merged_adapter) {
    train.fail(job.lora.is_dora     ? "use_dora"
               : job.merged_adapter ? "adapter_name_or_path"
                                    : "additional_target",
               "not modelled under FSDP");
  }
}

}  // namespace

void refuse_combinations(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  const Stack& stack = scenario.stack;
  if (sources.deepspeed) refuse_for_deepspeed(sources, scenario, *sources.deepspeed);
  refuse_for_quantization(train, scenario);
  refuse_for_batches(train, scenario);
  if (scenario.cluster.device.platform == Platform::ascend) refuse_for_ascend(train, scenario);
  if (job.is<Chat>()) refuse_for_chat(train, scenario);
  if (model.vision && model.vision->frames > 1 && Release(stack).refuses_conv3d() &&
      stack.is_at_least("torch", {2, 9}) && !stack.is_at_least("torch", {2, 10})) {
    throw InputError(
        fmt::format("--stack torch={}: LLaMA-Factory refuses torch 2.9 for this model's 3-D convolution; "
                    "use another release",
                    scenario.stack.versions.at("torch")));
  }
  if (job.fsdp()) refuse_for_fsdp(train, scenario, *job.fsdp());
  refuse_for_back_end(train, scenario);
}

}  // namespace memplan::llamafactory
