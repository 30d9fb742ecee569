#include "trainers/trl/refusals.hpp"

#include <fmt/format.h>

#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/trl/keys.hpp"
#include "trainers/trl/loading.hpp"
#include "trainers/trl/release.hpp"

namespace memplan::trl {
namespace {

void refuse_for_deepspeed(const Fields& train, const Scenario& scenario) {
  const Job& job = scenario.job;
  if (job.ranks_per_model() > 1) train.fail("deepspeed", "tensor_parallel is not modelled under TRL");
  if (job.zero_stage() == 3 && scenario.model.experts() && !scenario.stack.behaviour.lists_experts_as_leaves) {
    train.fail("deepspeed",
               "neither TRL nor this DeepSpeed tells ZeRO-3 to gather this model's experts together, so it hangs; use "
               "stage 2");
  }
  // trainer/utils.py, maybe_gather_lm_head_ctx, reads ZeRO-3's attributes, which a weight that trains loses once the
  // offloading hooks have saved it.
  const bool trains_head = job.tuning == Tuning::full || !job.lora.whole_modules.empty();
  if (job.zero_stage() == 3 && job.activation_offload && trains_head && fuses_head(job.recipe.loss)) {
    train.fail(
        "activation_offloading",
        "under ZeRO-3 it makes TRL's chunked loss fail, unless the head is frozen; set it to false, or use ZeRO-2");
  }
}

void refuse_for_fsdp(const Sources& sources, const Job& job) {
  if (job.lora.is_dora || Fields(sources.train).is_active("lora_modules_to_save")) {
    throw InputError("FSDP is not modelled under TRL with use_dora or lora_modules_to_save");
  }
  // models/utils.py, prepare_fsdp, otherwise makes the whole reference one unit.
  const bool wraps_layers = Release(sources).since({1, 20}) && sources.stack.is_at_least("accelerate", {1, 13});
  if (job.reference == Reference::copy && job.fsdp()->version == 2 && !wraps_layers) {
    throw InputError(
        "FSDP 2 with a reference model is modelled from TRL 1.20 and accelerate 1.13 on; use those, or FSDP 1");
  }
}

// liger_kernel/transformers/monkey_patch.py, apply_liger_kernel_to_*, replaces the `forward` of whatever model it gets.
void refuse_for_liger(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  if (scenario.job.is<RewardModelling>()) {
    train.fail("use_liger_kernel",
               "Liger gives the reward model a language model's forward pass, which fails; set it to false");
  }
  if (const Family& family = *scenario.model.family; !scenario.stack.behaviour.liger_knows_model) {
    train.fail("use_liger_kernel", fmt::format("Liger's kernels for {} models are not modelled", family.type));
  }
  // trainer/sft_trainer.py, compute_loss, reads an accuracy that Liger reports only in training.
  const Release release(sources);
  if (release.is("sft") && scenario.job.eval_batch && release.since({0, 26}) && !release.since({0, 27})) {
    train.fail("use_liger_kernel",
               "with it, TRL 0.26 fails at the first evaluation; use a later TRL, or do not evaluate");
  }
}

// FSDP flattens a unit's weights into one tensor, so the packed ones have to pose as the others' dtype.
void refuse_quantized_shards(const Sources& sources, const Scenario& scenario, const char* key) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  if (scenario.model.quantization.method != Quantization::Method::bnb4 || !job.recipe.casts_before_adapters.empty()) {
    train.fail(key,
               "under FSDP, only 4-bit weights that PEFT does not prepare are modelled; that takes "
               "fsdp_cpu_ram_efficient_loading, and TRL 1.4 for all commands");
  }
  if (train.text(storage_key(sources)) != "bfloat16" || scenario.model.dtype != DType::bf16) {
    train.fail(
        storage_key(sources),
        "FSDP shards 4-bit weights only if they are stored in the model's dtype; set this and dtype to bfloat16");
  }
}

void refuse_for_quantization(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  const char* key = train.flag("load_in_4bit")   ? "load_in_4bit"
                    : train.flag("load_in_8bit") ? "load_in_8bit"
                                                 : "model_name_or_path";
  if (job.tuning != Tuning::lora) train.fail(key, "quantized weights do not train; set use_peft");
  if (scenario.cluster.device.platform == Platform::ascend) {
    train.fail(key, "quantized weights on Ascend are not modelled");
  }
  if (job.zero_stage() == 3) train.fail(key, "quantized weights under ZeRO-3 are not modelled under TRL; use stage 2");
  if (job.fsdp()) refuse_quantized_shards(sources, scenario, key);
  if (job.half_precision == DType::fp16 && !job.deepspeed() && !job.recipe.casts_after_adapters.empty()) {
    train.fail("fp16",
               "this TRL casts the adapters of a quantized model to bfloat16, whose gradients PyTorch cannot unscale; "
               "use bf16, or TRL 1.20");
  }
}

void refuse_model(const Sources& sources) {
  const Fields train(sources.train);
  const ModelSpec& model = *sources.model;
  // trainer/utils.py, create_model_from_path, has them widened from 1.20 on.
  const bool stays_narrow =
      model.quantization.method == Quantization::Method::dequantized && !Release(sources).since({1, 20});
  const bool lacks_tower = model.vision && !Release(sources).loads_towers();
  if (lacks_tower || model.uses_remote_code || stays_narrow) {
    train.fail("model_name_or_path", fmt::format("a model with {} is not modelled under `trl {}` {}",
                                                 lacks_tower              ? "a vision tower"
                                                 : model.uses_remote_code ? "remote code"
                                                                          : "FP8 or MXFP4 weights",
                                                 sources.command, sources.stack.versions.at("trl")));
  }
}

}  // namespace

void refuse_inputs(const Sources& sources) {
  // All of TRL's commands take the commonest keys, and the others need more memory than `sft`.
  if (sources.command.empty()) {
    throw InputError(
        "these are TRL's settings, but no key says which command runs them; end the line with `-- trl sft` or "
        "`-- trl dpo`, or with kto or reward");
  }
  if (!Release(sources).has_command()) {
    throw InputError(
        fmt::format("--stack trl={}: this release has no `trl {}`", sources.stack.versions.at("trl"), sources.command));
  }
  const Fields train(sources.train);
  for (const std::string& key : train.keys()) {
    if (!train_keys().knows(key)) {
      train.fail(key, "TRL has no such key; the nearest is " + nearest(key, train_keys().keys()));
    }
  }
  refuse_model(sources);
  if (const std::string path = train.text("chat_template_path");
      !path.empty() && !path.ends_with(".jinja") && !path.ends_with(".j2")) {
    train.fail("chat_template_path", "another model's template resizes the vocabulary, which is not modelled");
  }
  if (train.has("dataset_kwargs") &&
      (!train.is_section("dataset_kwargs") || train.section("dataset_kwargs").flag("skip_prepare_dataset"))) {
    train.fail(
        "dataset_kwargs",
        "skip_prepare_dataset leaves the samples uncut, which is not modelled; write other arguments as a section");
  }
}

void refuse_combinations(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  if (job.attention == Attention::flash) {
    refuse_flash_attention(train, "attn_implementation", scenario.cluster.device, job, model);
  }
  if (model.quantization.packs()) refuse_for_quantization(sources, scenario);
  if (job.half_precision == DType::fp16 && job.data_parallel() && model.dtype != DType::fp32 &&
      (job.tuning == Tuning::full || (!job.lora.whole_modules.empty() && job.recipe.casts_before_adapters.empty()))) {
    train.fail("fp16", "PyTorch cannot unscale the gradients of 16-bit weights; set dtype: float32, or use DeepSpeed");
  }
  if (job.reference != Reference::none && model.experts() && model.experts()->has_balancing_loss &&
      !Release(sources).balances_experts()) {
    train.fail("model_name_or_path",
               "output_router_logits in its config.json is not modelled with a reference before TRL 1.8");
  }
  if (job.uses_liger) refuse_for_liger(sources, scenario);
  if (job.deepspeed()) refuse_for_deepspeed(train, scenario);
  if (job.fsdp()) refuse_for_fsdp(sources, job);
  refuse_for_back_end(train, scenario);
}

}  // namespace memplan::trl
