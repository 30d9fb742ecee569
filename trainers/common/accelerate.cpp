#include "trainers/common/accelerate.hpp"

#include <nlohmann/json.hpp>

#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/hub.hpp"
#include "trainers/common/keys.hpp"

namespace memplan {
namespace {

constexpr std::string_view kFsdpFlags = "fsdp_config.fsdp_";

}  // namespace

void check_accelerate(const Document& document, Warnings& warnings) {
  const Fields config(document);
  if (!config.has("distributed_type")) config.fail("distributed_type", "missing; is this a config of accelerate?");
  config.choice("distributed_type", {"no", "NO", "MULTI_GPU", "MULTI_NPU", "FSDP", "DEEPSPEED"});
  common_keys("accelerate").check(config, warnings);
  common_keys("accelerate_deepspeed").check(config.section("deepspeed_config"), warnings);
  if (const Fields dynamo = config.section("dynamo_config");
      dynamo.is_active("dynamo_backend") && lowercase(dynamo.text("dynamo_backend")) != "no") {
    dynamo.fail("dynamo_backend", "torch.compile is not modelled");
  }
}

std::string default_accelerate_config(const Host& host, const Environment& environment) {
  const std::string path = hugging_face_home({host, environment}) + "/accelerate/default_config.yaml";
  return host.exists(path) ? path : "";
}

std::string accelerate_section_of(const std::string& flag) {
  if (flag.starts_with("parallelism_config_")) return "parallelism_config";
  if (flag.starts_with("fsdp_") && common_keys("fsdp").knows(flag.substr(flag.find('_') + 1))) return "fsdp_config";
  return common_keys("accelerate_deepspeed").moves_memory(flag) ? "deepspeed_config" : "";
}

Document with_flags(const std::optional<Document>& config, const std::vector<std::string>& flags) {
  Document merged = config.value_or(Document({{"distributed_type", "MULTI_GPU"}}, "accelerate launch"));
  for (const std::string& flag : flags) {
    const auto [key, value] = split_assignment(flag, "key=value");
    const std::string word = lowercase(value);
    // A config may leave out the prefix of FSDP's keys.
    if (key.starts_with(kFsdpFlags)) merged.erase("fsdp_config." + key.substr(kFsdpFlags.size()));
    const Json read = Json::parse(word, nullptr, false);
    merged.merge(key, read.is_number() || read.is_boolean() ? read : Json(value));
  }
  return merged;
}

// accelerate's commands/launch.py, _validate_launch_command, lets the flag win in 1.7, and the config in 1.0.
void refuse_overruled_flags(const Document& config, const std::vector<std::string>& flags, const Stack& stack) {
  if (stack.is_at_least("accelerate", {1, 7})) return;
  for (const std::string& flag : flags) {
    const auto [key, value] = split_assignment(flag, "key=value");
    const std::string name = key.substr(key.find('.') + 1);
    const std::string section = accelerate_section_of(name);
    if (section.empty()) continue;
    if (const Fields keys = Fields(config).section(section);
        keys.has(name) && lowercase(keys.text(name)) != lowercase(value)) {
      keys.fail(name, "before accelerate 1.7 this may win over the launcher's --" + name + "; keep one");
    }
  }
}

void apply_mixed_precision(const Document& accelerate, Document& train) {
  const std::string precision = Fields(accelerate).choice("mixed_precision", {"no", "bf16", "fp16"});
  if (precision != "no" && !Fields(train).flag("bf16") && !Fields(train).flag("fp16")) train.set(precision, true);
}

std::optional<Document> deepspeed_of(const Document& accelerate, const Stack& stack, const ConfigFolder& folder,
                                     const DeepSpeedFinder& find) {
  const Fields top(accelerate);
  if (top.text("distributed_type") != "DEEPSPEED") return std::nullopt;
  const Fields keys = top.section("deepspeed_config");
  std::optional<Document> config =
      find(keys, "deepspeed_config_file", ConfigFolder(folder.host, accelerate.source(), folder.working));
  if (!config) {
    Json zero = {{"stage", keys.count("zero_stage", 2, {0, 3})}};
    for (const std::string part : {"offload_optimizer", "offload_param"}) {
      const std::string device = keys.choice(part + "_device", {"none", "cpu", "nvme"});
      if (device != "none") zero[part] = {{"device", device}};
      if (device == "nvme") zero[part]["nvme_path"] = keys.text(part + "_nvme_path");
    }
    if (keys.flag("zero3_save_16bit_model")) zero["stage3_gather_16bit_weights_on_model_save"] = true;
    Json root = stock_deepspeed(0, false).root();
    root["zero_optimization"] = zero;
    config.emplace(root, accelerate.source());
  }
  // From 1.0 on, utils/dataclasses.py, set_deepspeed_weakref, tells transformers of ZeRO-3 whatever this flag says.
  if (Fields(*config).section("zero_optimization").count("stage", 0, {0, 3}) == 3 &&
      !keys.flag("zero3_init_flag", true) && !stack.is_at_least("accelerate", {1})) {
    keys.fail("zero3_init_flag", "before accelerate 1.0 the whole model then loads first, which is not modelled");
  }
  return config;
}

}  // namespace memplan
