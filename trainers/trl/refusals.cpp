#include "trainers/trl/refusals.hpp"

#include <fmt/format.h>

#include "support/text.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/trl/keys.hpp"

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
}

}  // namespace

void refuse_inputs(const Sources& sources) {
  const Stack& stack = sources.stack;
  if (!stack.is_at_least("trl", {0, 24}) || stack.is_at_least("trl", {0, 25})) {
    throw InputError(
        fmt::format("--stack trl={}: only TRL 0.24 is modelled, and other releases have other defaults and losses",
                    stack.versions.at("trl")));
  }
  const Fields train(sources.train);
  for (const std::string& key : train.keys()) {
    if (!train_keys().knows(key)) {
      train.fail(key, "TRL 0.24 has no such key; the nearest is " + nearest(key, train_keys().keys()));
    }
  }
  if (train.flag("load_in_4bit")) {
    train.fail("load_in_4bit", "quantization under TRL is not modelled");  // A plan may have set it.
  }
  const ModelSpec& model = *sources.model;
  if (model.vision || model.uses_remote_code || model.quantization.method != Quantization::Method::none) {
    train.fail("model_name_or_path", fmt::format("a model with {} is not modelled under TRL",
                                                 model.vision             ? "a vision tower"
                                                 : model.uses_remote_code ? "remote code"
                                                                          : "quantized weights"));
  }
  if (sources.media.asks_for_pictures()) {
    throw InputError("--image-size, --images, --video-frames: " + model.name + " takes only text");
  }
  if (const std::string path = train.text("chat_template_path");
      !path.empty() && !path.ends_with(".jinja") && !path.ends_with(".j2")) {
    train.fail("chat_template_path", "another model's template resizes the vocabulary, which is not modelled");
  }
  for (const std::string& loss : train.list("loss_type")) {
    if (loss == "dft" || loss == "sft") train.fail("loss_type", loss + " is not modelled");
  }
}

void refuse_combinations(const Fields& train, const Scenario& scenario) {
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  if (job.attention == Attention::flash) {
    refuse_flash_attention(train, "attn_implementation", scenario.cluster.device, job, model);
  }
  if (job.half_precision == DType::fp16 && job.data_parallel() && job.tuning == Tuning::full &&
      model.dtype != DType::fp32) {
    train.fail("fp16", "PyTorch cannot unscale the gradients of 16-bit weights; set dtype: float32, or use DeepSpeed");
  }
  if (job.is<Dpo>() && model.experts() && model.experts()->has_balancing_loss) {
    train.fail("model_name_or_path", "output_router_logits in its config.json is not modelled under DPO");
  }
  if (job.uses_liger && !model.family->ecosystem.liger.loss) {
    train.fail("use_liger_kernel", fmt::format("Liger's kernels for {} models are not modelled", model.family->type));
  }
  if (job.deepspeed()) refuse_for_deepspeed(train, scenario);
  if (job.fsdp() && (job.is<Dpo>() || job.lora.is_dora || !job.lora.whole_modules.empty())) {
    throw InputError("FSDP is not modelled under TRL with dpo, use_dora or lora_modules_to_save");
  }
  refuse_for_back_end(train, scenario);
}

}  // namespace memplan::trl
