#include "trainers/transformers/job.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/text.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/training_arguments.hpp"

namespace memplan::own_script {
namespace {

// A script that only trains adapters has no switch for them.
bool trains_adapters(const Fields& train) {
  return train.flag("use_lora", train.has("lora_r") || train.has("lora_target_modules") || quantized_bits(train) > 0);
}

// Scripts take the names as words, or as one word with commas.
std::vector<std::string> read_names(const Fields& train, const char* key) {
  std::vector<std::string> names;
  for (const std::string& entry : train.list(key)) {
    for (const std::string& name : split(entry, ',')) names.push_back(name);
  }
  std::erase(names, "");
  return names;
}

Lora read_lora(const Fields& train) {
  Lora lora{.rank = train.count("lora_r", 64, {1, kLargestRank}),
            .dropout = train.number("lora_dropout", 0.05, 0, 1),
            .targets = read_names(train, "lora_target_modules"),
            .whole_modules = read_names(train, "modules_to_save"),
            .is_dora = train.flag("use_dora")};
  if (lora.targets.size() == 1 && (lora.targets.front() == "all-linear" || lora.targets.front() == "all")) {
    lora.targets.clear();
  }
  lora.passes_all_linear = lora.targets.empty();
  return lora;
}

Attention read_attention(const Sources& sources) {
  const Fields train(sources.train);
  const char* key = train.has("attn_implementation") ? "attn_implementation" : "use_flash_attn";
  if (!train.is_active(key)) return default_attention(sources);
  const Attention wanted =
      asks_for_flash_attention(train)
          ? Attention::flash
          : choose<Attention>(
                train, key,
                {{"sdpa", Attention::sdpa}, {"eager", Attention::eager}, {"flash_attention_2", Attention::flash}});
  if (!sources.model->offers(wanted)) {
    train.fail(key, fmt::format("not modelled for {} models", sources.model->family->type));
  }
  return wanted;
}

Count read_cutoff(const Fields& train, const ModelSpec& model) {
  constexpr Range kLength{2, kLongestSample};
  if (train.has("max_length")) return train.count("max_length", 0, kLength);
  if (!says_length(train)) return std::clamp(model.context_length, kLength.least, kLength.most);
  return train.count("max_source_length", 0, {1, kLength.most}) +
         train.count("max_target_length", 0, {1, kLength.most});
}

Recipe recipe_for(const Sources& sources) {
  const Fields train(sources.train);
  Recipe recipe{.loads_on_host = true};
  // peft/utils/other.py, prepare_model_for_kbit_training.
  if (quantized_bits(train) > 0 || sources.model->quantization.packs()) {
    recipe.casts_before_adapters = {{Cast::Of::all, DType::fp32}};
  }
  // Only from 5.0 on does trainer.py, Trainer.__init__, turn the cache off, and not in a vision-language model, whose
  // decoder has a config of its own.
  recipe.keeps_kv_cache = recipe.evaluation_keeps_kv_cache =
      !sources.stack.is_at_least("transformers", {5}) || sources.model->vision;
  recipe.padding_multiple = train.count("pad_to_multiple_of", 1, {1, 1 << 14});
  return recipe;
}

}  // namespace

bool says_length(const Fields& train) {
  return train.has("max_length") || (train.has("max_source_length") && train.has("max_target_length"));
}

bool asks_for_flash_attention(const Fields& train) {
  return train.has("attn_implementation") ? train.text("attn_implementation") == "flash_attention_2"
                                          : train.flag("use_flash_attn");
}

Count quantized_bits(const Fields& train) {
  if (train.flag("load_in_4bit")) return 4;
  if (train.flag("load_in_8bit")) return 8;
  return choose<Count>(train, "bits", {{"16", 0}, {"32", 0}, {"8", 8}, {"4", 4}});
}

Job read_job(const Sources& sources, Warnings& warnings) {
  const Fields train(sources.train);
  Job job{.objective = Supervised(),
          .recipe = recipe_for(sources),
          .tuning = trains_adapters(train) ? Tuning::lora : Tuning::full};
  if (job.tuning == Tuning::lora) job.lora = read_lora(train);
  const bool freezes_tower = train.flag("freeze_vision_tower");
  job.frozen = {.tower = freezes_tower, .projector = freezes_tower, .projector_has_deepstack = true};
  job.half_precision = read_half_precision(train, sources.hardware.device, false);
  job.attention = read_attention(sources);
  job.uses_liger = train.flag("use_liger_kernel");
  job.uses_linear_attention_kernels = sources.model->delta_rule() != nullptr &&
                                      sources.stack.behaviour.has_linear_attention_kernels &&
                                      sources.hardware.device.platform == Platform::cuda;
  job.checkpoints = train.flag("gradient_checkpointing");
  const bool reenters = asks_for_reentry(train).value_or(sources.stack.behaviour.checkpoints_reenter_by_default);
  job.checkpointing = reenters ? Checkpointing::reentrant : Checkpointing::non_reentrant;
  job.cutoff = read_cutoff(train, *sources.model);
  read_batches(train, job, warnings);
  read_loop(sources, job);
  // trainer.py, Trainer._wrap_model, cannot see that a PEFT model is checkpointed.
  job.parallelism = read_ddp(train, job.tuning == Tuning::lora || !job.checkpoints);
  return job;
}

void load_model(const Fields& train, Scenario& scenario) {
  const Job& job = scenario.job;
  ModelSpec& model = scenario.model;
  model.dtype = choose<DType>(train, "dtype",
                              {{"float32", DType::fp32},
                               {"bfloat16", DType::bf16},
                               {"float16", DType::fp16},
                               {"auto", model.dtype},
                               {"fp32", DType::fp32},
                               {"bf16", DType::bf16},
                               {"fp16", DType::fp16}});
  if (const Count bits = quantized_bits(train); bits > 0 && !model.quantization.packs()) {
    model.quantization = {.method = bits == 4 ? Quantization::Method::bnb4 : Quantization::Method::bnb8,
                          .bits = bits,
                          .quantizes_scales = bits == 4 && train.flag("double_quant"),
                          .compute_dtype = job.half_precision.value_or(DType::fp32),
                          .packs_into_bytes = true};
  }
  // integrations/liger.py, apply_liger_kernel.
  if (job.uses_liger) model.liger = scenario.stack.behaviour.liger;
  model.liger.patches_built_model = true;
}

}  // namespace memplan::own_script
