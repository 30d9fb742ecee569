#include "trainers/swift/starter.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "model_specs/families/catalog.hpp"
#include "support/fields.hpp"

namespace memplan::swift {
namespace {

// These are in ms-swift's own list of datasets. The number takes so many samples.
const char* demo_data_for(const Sources& sources) {
  if (sources.command != "rlhf") {
    return sources.command == "pt" ? "swift/chinese-c4#500" : "AI-ModelScope/alpaca-gpt4-data-en#500";
  }
  return Fields(sources.train).text("rlhf_type") == "kto"
             ? "AI-ModelScope/ultrafeedback-binarized-preferences-cleaned-kto#500"
             : "hjh0119/shareAI-Llama3-DPO-zh-en-emoji#500";
}

}  // namespace

Sources starter_for(Sources sources, TuningMethod method) {
  const Document given = sources.train;
  const Fields own(given);
  for (const char* key : {"tuner_type", "quant_method", "quant_bits"}) {
    if (own.has(key)) own.fail(key, "explore sets this for each method; choose one with --method instead");
  }
  const auto fill_in = [&](const char* key, const Json& value) {
    if (!own.has(key)) sources.train.set(key, value);
  };
  // The catalog's ids are Hugging Face's, and ms-swift looks on ModelScope unless it is told otherwise.
  const ModelSpec& model = *sources.model;
  const bool is_bare = model.source == "catalog" && own.text("model").find('/') == std::string::npos;
  if (const std::string id = is_bare ? hub_id_of(own.text("model")) : ""; !id.empty()) {
    sources.train.set("model", id);
    if (!id.starts_with("Qwen/")) fill_in("use_hf", true);
  }
  fill_in("tuner_type", method == TuningMethod::full ? "full" : "lora");
  if (method != TuningMethod::full) {
    fill_in("lora_rank", 8);
    fill_in("target_modules", "all-linear");
  }
  if (method == TuningMethod::qlora && !model.quantization.packs()) {
    fill_in("quant_method", "bnb");
    fill_in("quant_bits", 4);
  }
  fill_in("torch_dtype", sources.hardware.device.has_bf16 ? "bfloat16"
                         : method == TuningMethod::full   ? "float32"
                                                          : "float16");
  // With `use_hf`, this prefix still takes a dataset from ModelScope.
  fill_in("dataset", fmt::format("{}{}", Fields(sources.train).flag("use_hf") ? "MS::" : "", demo_data_for(sources)));
  fill_in("max_length", 2048);
  fill_in("output_dir", fmt::format("output/{}/{}", model.name, name_of(method)));
  fill_in("per_device_train_batch_size", 1);
  fill_in("gradient_accumulation_steps", 8);
  fill_in("num_train_epochs", 1);
  return sources;
}

}  // namespace memplan::swift
