#include "trainers/common/unsloth.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model_specs/families/family.hpp"
#include "support/text.hpp"
#include "trainers/common/hub.hpp"

namespace memplan {
namespace {

void refuse_the_rest(const Fields& train, const char* key, const Scenario& scenario) {
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  if (!model.family->ecosystem.has_unsloth_model) {
    train.fail(key,
               fmt::format("Unsloth runs {} models through torch.compile, which is not modelled", model.family->type));
  }
  const bool has_other_weights = model.quantization.packs() && model.quantization.method != Quantization::Method::bnb4;
  const char* obstacle =
      job.tuning != Tuning::lora || job.lora.is_dora || !job.lora.whole_modules.empty() ? "anything but plain LoRA"
      : !std::holds_alternative<ModelLoss>(job.recipe.loss) || !is_language_modelling(job.objective) ? "another loss"
      : !job.data_parallel()                               ? "DeepSpeed or FSDP"
      : job.separates_packed || job.is_padding_free        ? "samples that are kept apart in one row"
      : has_other_weights                                  ? "these quantized weights"
      : scenario.cluster.device.platform != Platform::cuda ? "an NPU"
                                                           : nullptr;
  if (obstacle != nullptr) train.fail(key, fmt::format("Unsloth is not modelled with {}", obstacle));
}

// unsloth/models/loader_utils.py, get_model_name, swaps a name on the Hub for that of Unsloth's own copy.
void swap_checkpoint(const std::string& name, bool asks_for_4_bits, Scenario& scenario) {
  ModelSpec& model = scenario.model;
  Quantization& weights = model.quantization;
  if (!is_hub_id(name)) return;
  if (weights.is_in_checkpoint && !asks_for_4_bits && lowercase(name).starts_with("unsloth/")) {
    weights = {.compute_dtype = weights.compute_dtype};
    scenario.warnings.push_back(
        {"unsloth_swaps_checkpoint", fmt::format("without {}: 4, Unsloth loads the 16-bit model in place of {}",
                                                 scenario.key_of(Setting::quantization), name)});
  }
  if (!weights.packs() || weights.is_in_checkpoint) return;
  const AttentionSpec& attention = *model.attention();
  const Count widths = 2 * (attention.heads + attention.kv_heads) * attention.head_dim + 3 * model.mlp()->width;
  scenario.cluster.margin += model.depth() * model.hidden_size * widths * 3 / 2;
  scenario.warnings.push_back({"unsloth_swaps_checkpoint",
                               "Unsloth may load a copy of this model that leaves some layers in 16 bits, so the "
                               "margin has room for all of them; "
                               "for an exact answer, name a folder or a checkpoint that ends in -bnb-4bit"});
}

}  // namespace

// unsloth/models/llama.py, FastLlamaModel.pre_patch and patch_peft_model.
void apply_unsloth(const Fields& train, const char* key, bool asks_for_4_bits, Scenario& scenario) {
  refuse_the_rest(train, key, scenario);
  Job& job = scenario.job;
  ModelSpec& model = scenario.model;
  swap_checkpoint(train.text(scenario.key_of(Setting::model)), asks_for_4_bits, scenario);
  // Its norms, rotation and loss work as Liger's do. The loss takes larger chunks only while memory is free
  // (unsloth_zoo/fused_losses/cross_entropy_loss.py, _get_chunk_multiplier).
  model.liger = {.loss = true, .norms = true, .rotary = true, .patches_built_model = true};
  model.dtype = job.half_precision.value_or(model.dtype);
  // Releases before 2026 fall back to PEFT under dropout, which needs more.
  const bool fuses = job.lora.dropout == 0;
  job.lora.kernels = {.mlp = fuses, .qkv = fuses, .output = fuses, .add_in_place = true};
  job.checkpoints = true;
  job.checkpointing = Checkpointing::offloaded;
  job.recipe.embeddings_require_gradients = true;
  job.recipe.offers_liger = false;
  // Without flash-attn it takes xformers, whose kernel is SDPA's memory-efficient one, with the heads repeated.
  job.attention = Attention::sdpa;
  scenario.stack.behaviour.sdpa_takes_grouped_heads = false;
  scenario.stack.behaviour.evaluation_skips_logits = false;
}

}  // namespace memplan
