#include "trainers/llamafactory/starter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

#include "model_specs/families/catalog.hpp"
#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/data.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

// The trainer does not know the catalog, so a bare name becomes the model's id on the Hub.
std::string loadable_name(const std::string& given, const ModelSpec& model) {
  const std::string id = model.source == "catalog" && given.find('/') == std::string::npos ? hub_id_of(given) : "";
  return id.empty() ? given : id;
}

std::string template_for(const std::string& name, const ModelSpec& model, const Release& release) {
  const Table table = trainers_table("llamafactory/templates.tsv");
  const auto is_in_name = [lower = lowercase(name)](const std::string& word) {
    return lower.find(word) != std::string::npos;
  };
  for (std::size_t row = 0; row < table.size(); ++row) {
    const std::string& types = table.cell(row, "types");
    if ((types.empty() || std::ranges::count(split(types, ' '), model.family->type) > 0) &&
        std::ranges::all_of(split(table.cell(row, "words"), ' '), is_in_name) &&
        release.since(parse_version(table.cell(row, "since")))) {
      return table.cell(row, "template");
    }
  }
  throw std::logic_error("the last row of templates.tsv has to match every model");
}

// These are in LLaMA-Factory's data/dataset_info.json.
const char* demo_data_for(const std::string& stage) {
  if (stage == "dpo" || stage == "rm") return "dpo_en_demo";
  return stage == "kto" ? "kto_en_demo" : stage == "pt" ? "c4_demo" : "alpaca_en_demo";
}

}  // namespace

Sources starter_for(Sources sources, TuningMethod method, const Host& host) {
  const Document given = sources.train;
  const Fields own(given);
  for (const char* key : {"finetuning_type", "quantization_bit"}) {
    if (own.has(key)) own.fail(key, "explore sets this for each method; choose one with --method instead");
  }
  const auto fill_in = [&](const char* key, const Json& value) {
    if (!own.has(key)) sources.train.set(key, value);
  };
  const ModelSpec& model = *sources.model;
  const std::string path = loadable_name(own.text("model_name_or_path"), model);
  sources.train.set("model_name_or_path", path);
  if (model.uses_remote_code) fill_in("trust_remote_code", true);
  if (method == TuningMethod::qlora && !model.quantization.packs()) fill_in("quantization_bit", 4);

  fill_in("stage", "sft");
  fill_in("do_train", true);
  fill_in("finetuning_type", method == TuningMethod::full ? "full" : "lora");
  if (method != TuningMethod::full) {
    fill_in("lora_rank", 8);
    fill_in("lora_target", "all");
  }
  fill_in("dataset", demo_data_for(own.text("stage", "sft")));
  // The installed package has no data folder. LLaMA-Factory's own tests read the same data from the Hub.
  if (!own.has("dataset") && !host.exists("data/dataset_info.json")) {
    fill_in("dataset_dir", "REMOTE:llamafactory/demo_data");
  }
  const std::string name =
      std::filesystem::path(path).filename().empty() ? model.name : std::filesystem::path(path).filename().string();
  fill_in("template", template_for(name, model, Release(sources.stack)));
  fill_in("cutoff_len", 2048);
  fill_in("output_dir", fmt::format("saves/{}/{}", name, name_of(method)));
  fill_in("per_device_train_batch_size", 1);
  fill_in("gradient_accumulation_steps", 8);
  fill_in("learning_rate", method == TuningMethod::full ? 1e-5 : 1e-4);
  fill_in("num_train_epochs", 3);
  fill_in("lr_scheduler_type", "cosine");
  fill_in("logging_steps", 10);
  fill_in("report_to", "none");
  if (!own.has("bf16") && !own.has("fp16") && !own.has("pure_bf16")) {
    fill_in(sources.hardware.device.has_bf16 ? "bf16" : "fp16", true);
  }
  return sources;
}

}  // namespace memplan::llamafactory
