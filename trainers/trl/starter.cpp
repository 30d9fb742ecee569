#include "trainers/trl/starter.hpp"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>

#include "model_specs/families/catalog.hpp"
#include "support/fields.hpp"

namespace memplan::trl {

Sources starter_for(Sources sources, TuningMethod method) {
  static const std::map<std::string, std::string> kDatasets = {{"sft", "trl-lib/Capybara"},
                                                               {"dpo", "trl-lib/ultrafeedback_binarized"},
                                                               {"kto", "trl-lib/kto-mix-14k"},
                                                               {"reward", "trl-lib/ultrafeedback_binarized"}};
  if (sources.command.empty()) sources.command = "sft";
  const Document given = sources.train;
  const Fields own(given);
  for (const char* key : {"use_peft", "load_in_4bit", "load_in_8bit"}) {
    if (own.has(key)) own.fail(key, "explore sets this for each method; choose one with --method instead");
  }
  const auto fill_in = [&](const char* key, const Json& value) {
    if (!own.has(key)) sources.train.set(key, value);
  };
  const ModelSpec& model = *sources.model;
  const bool is_bare = model.source == "catalog" && own.text("model_name_or_path").find('/') == std::string::npos;
  if (const std::string id = is_bare ? hub_id_of(model.name) : ""; !id.empty()) {
    sources.train.set("model_name_or_path", id);
  }

  // PyTorch cannot unscale the gradients of 16-bit weights that train.
  const bool has_bf16 = sources.hardware.device.has_bf16 && !own.flag("fp16");
  fill_in("dtype", has_bf16 ? "bfloat16" : method == TuningMethod::full ? "float32" : "float16");
  if (!own.has("bf16") && !own.has("fp16")) fill_in(has_bf16 ? "bf16" : "fp16", true);
  fill_in("use_peft", method != TuningMethod::full);
  if (method != TuningMethod::full) {
    fill_in("lora_r", 16);
    fill_in("lora_target_modules", "all-linear");
    if (model.experts() != nullptr) fill_in("lora_dropout", 0.0);  // PEFT's adapters on stacked experts take none.
    if (sources.command == "reward") fill_in("lora_task_type", "SEQ_CLS");
  }
  if (method == TuningMethod::qlora && !model.quantization.packs()) fill_in("load_in_4bit", true);
  if (!own.has("datasets")) fill_in("dataset_name", kDatasets.at(sources.command));
  fill_in("max_length", 2048);
  fill_in("output_dir", fmt::format("saves/{}/{}", model.name, name_of(method)));
  fill_in("per_device_train_batch_size", sources.command == "kto" ? 2 : 1);
  fill_in("gradient_accumulation_steps", 8);
  if (sources.command == "sft") fill_in("learning_rate", method == TuningMethod::full ? 2e-5 : 2e-4);
  fill_in("report_to", "none");
  return sources;
}

}  // namespace memplan::trl
