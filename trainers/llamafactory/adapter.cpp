#include "trainers/llamafactory/adapter.hpp"

#include <fmt/format.h>

#include "model_specs/hardware/overheads.hpp"
#include "support/fields.hpp"
#include "trainers/llamafactory/job.hpp"

namespace memplan::llamafactory {
namespace {

constexpr const char* kKey = "adapter_name_or_path";

Lora read_saved(const Fields& saved, Lora lora) {
  saved.choice("peft_type", {"LORA"});
  for (const char* key : {"rank_pattern", "layers_to_transform", "target_parameters", "exclude_modules", "bias"}) {
    if (saved.is_active(key)) saved.fail(key, "not modelled in a saved adapter");
  }
  lora.rank = saved.count("r", 8, {1, kLargestRank});
  lora.dropout = saved.number("lora_dropout", 0, 0, 1);
  lora.targets = saved.list("target_modules");
  if (lora.targets == std::vector<std::string>{"all"}) lora.targets.clear();
  lora.whole_modules = saved.list("modules_to_save");
  lora.is_dora = saved.flag("use_dora");
  return lora;
}

}  // namespace

std::optional<Document> find_adapter(const Fields& train, const ConfigFolder& folder, bool is_chat,
                                     Warnings& warnings) {
  const std::vector<std::string> paths = train.list(kKey);
  if (paths.empty()) return std::nullopt;
  std::optional<Document> found =
      folder.find(fmt::format("{}/{}/adapter_config.json", paths.back(), train.text("adapter_folder", ".")));
  if (found) return found;
  const bool continues = !is_chat && !train.flag("create_new_adapter");
  if (continues && !train.has("lora_rank")) {
    train.fail(kKey,
               "it has no adapter_config.json here, and its rank decides the memory; copy that file here, or give its "
               "lora_rank and lora_target");
  }
  warnings.push_back(
      {"adapter_assumed",
       fmt::format("{} has no adapter_config.json here, so it is taken to have {}", paths.back(),
                   continues ? "this config's lora_rank and lora_target" : "a large rank on all linear layers")});
  return found;
}

void apply_adapter(const Fields& train, const std::optional<Document>& adapter, const ModelSpec& model, Job& job) {
  const std::size_t count = train.list(kKey).size();
  if (count == 0) return;
  if (train.text("finetuning_type", "lora") != "lora") {
    train.fail(kKey, "LLaMA-Factory takes it only with finetuning_type: lora");
  }
  const bool continues = !job.is<Chat>() && !train.flag("create_new_adapter");
  const Lora saved = adapter     ? read_saved(Fields(*adapter), read_lora(train))
                     : continues ? read_lora(train)
                                 : Lora{.rank = static_cast<Count>(assumed("unknown_adapter_rank"))};
  if (continues) job.lora = saved;
  if (continues && count == 1) return;
  if (model.quantization.packs() || job.zero_stage() == 3) {
    train.fail(kKey, "merging an adapter into quantized or ZeRO-3 weights is not modelled");
  }
  job.merged_adapter = saved;
}

}  // namespace memplan::llamafactory
