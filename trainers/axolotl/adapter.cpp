#include "trainers/axolotl/adapter.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "trainers/axolotl/config.hpp"
#include "trainers/axolotl/fsdp.hpp"

namespace memplan::axolotl {
namespace {

// PEFT takes a list for the ends of module names, and a text for a pattern of whole names.
void read_targets(const Fields& config, const char* key, Lora& lora) {
  if (config.is_list(key)) {
    lora.targets = config.list(key);
  } else if (config.text(key) != "all-linear") {
    lora.pattern = config.text(key);
  }
}

Lora read_saved_adapter(const Fields& saved) {
  saved.choice("peft_type", {"LORA"});
  for (const char* key : {"rank_pattern", "layers_to_transform", "target_parameters", "exclude_modules", "bias"}) {
    if (saved.is_active(key)) saved.fail(key, "not modelled in a saved adapter");
  }
  Lora lora{.rank = saved.required_count("r", {1, kLargestRank}),
            .dropout = saved.number("lora_dropout", 0, 0, 1),
            .whole_modules = saved.list("modules_to_save"),
            .is_dora = saved.flag("use_dora")};
  read_targets(saved, "target_modules", lora);
  return lora;
}

Lora read_new_adapter(const Fields& train, const ModelSpec& model) {
  constexpr const char* kKey = "lora_target_modules";
  const bool is_pissa = train.choice("peft_init_lora_weights", {"yes", "no", "gaussian", "pissa"}) == "pissa";
  Lora lora{.rank = train.required_count("lora_r", {1, kLargestRank}),
            .dropout = train.number("lora_dropout", 0, 0, 1),
            .whole_modules = train.list("lora_modules_to_save"),
            .is_dora = train.flag("peft_use_dora"),
            .parameters = train.list("lora_target_parameters"),
            .start = is_pissa ? Lora::Start::from_svd : Lora::Start::at_random};
  if (!train.flag("lora_target_linear")) {
    if (!train.is_active(kKey)) train.fail(kKey, "missing; list the modules, or set lora_target_linear: true");
    read_targets(train, kKey, lora);
    return lora;
  }
  for (const std::string& name : train.list(kKey)) {
    if (name != "lm_head" && name != "embed_tokens") continue;
    if (model.vision || model.experts() != nullptr) {
      train.fail(kKey,
                 fmt::format("{} beside lora_target_linear is not modelled with experts or a vision tower", name));
    }
    lora.targets.push_back(name);
  }
  if (!lora.targets.empty()) lora.targets.emplace_back(kAllLinear);
  return lora;
}

// utils/schemas/config.py, check_auto_enable_lora_kernels.
bool turns_kernels_on(const Sources& sources) {
  const Fields train(sources.train);
  const bool is_chosen = train.has("lora_embedding_kernel") ||
                         std::ranges::any_of(kLoraKernelKeys, [&](const char* key) { return train.has(key); });
  if (is_chosen || !since(sources, {0, 10}) || train.is_active("rl") || train.flag("load_in_8bit")) return false;
  if (since(sources, {0, 15}) && train.flag("trust_remote_code")) return false;
  const bool knows_dropout = since(sources, {0, 16}) || train.has("lora_dropout");
  return knows_dropout && (fsdp_version(sources) != 1 || sources.hardware.ranks == 1);
}

// monkeypatch/lora_kernels.py, apply_lora_kernel_patches.
LoraKernels read_kernels(const Sources& sources, const Lora& lora) {
  const Fields train(sources.train);
  for (const char* key : kLoraKernelKeys) {
    if (train.is_active("rl") && train.flag(key) && !since(sources, {0, 21})) {
      train.fail(key, "before 0.21, Axolotl stops at its LoRA kernels under rl");
    }
  }
  if (!since(sources, {0, 16}) && (lora.dropout > 0 || lora.is_dora)) return {};
  const bool are_on = turns_kernels_on(sources);
  // get_attention_cls_from_config takes Mistral's class for every model with Mistral's tower, and so misses Ministral
  // 3's.
  const AttentionSpec* attention = sources.model->attention();
  const bool is_missed =
      sources.model->vision && attention != nullptr && attention->query_scaling == QueryScaling::in_own_dtype;
  const LoraKernels kernels{.mlp = train.flag("lora_mlp_kernel", are_on),
                            .qkv = train.flag("lora_qkv_kernel", are_on) && !is_missed,
                            .output = train.flag("lora_o_kernel", are_on) && !is_missed,
                            .embedding = train.flag("lora_embedding_kernel", are_on && since(sources, {0, 16})),
                            .add_in_place = since(sources, {0, 18})};
  const bool is_classifier = train.flag("reward_model") && since(sources, {0, 13});
  if (is_classifier && (kernels.mlp || kernels.qkv || kernels.output) && !since(sources, {0, 21})) {
    train.fail("reward_model",
               "before 0.21, Axolotl stops at its LoRA kernels in a reward model; set lora_mlp_kernel, lora_qkv_kernel "
               "and lora_o_kernel to false");
  }
  const char* obstacle = lora.is_dora ? "peft_use_dora" : train.flag("load_in_8bit") ? "load_in_8bit" : nullptr;
  if (obstacle != nullptr && (kernels.mlp || kernels.qkv || kernels.output)) {
    train.fail(
        obstacle,
        "not modelled in Axolotl's LoRA kernels; set lora_mlp_kernel, lora_qkv_kernel and lora_o_kernel to false");
  }
  return kernels;
}

Quantization read_4_bits(const Fields& train, DType dtype) {
  const Fields options = train.section("bnb_config_kwargs");
  for (const std::string& key : options.keys()) {
    const bool is_harmless = key == "bnb_4bit_quant_type" || key == "bnb_4bit_quant_storage" ||
                             key == "llm_int8_has_fp16_weight" || key == "llm_int8_threshold";
    if (!is_harmless && key != "bnb_4bit_use_double_quant") options.fail(key, "not modelled");
  }
  return {.method = Quantization::Method::bnb4,
          .bits = 4,
          .quantizes_scales = options.flag("bnb_4bit_use_double_quant", true),
          .compute_dtype = dtype};
}

}  // namespace

Lora read_lora(const Sources& sources) {
  const Fields train(sources.train);
  const auto saved = sources.others.find(kSavedAdapter);
  Lora lora = saved != sources.others.end() ? read_saved_adapter(Fields(saved->second))
                                            : read_new_adapter(train, *sources.model);
  lora.has_own_rates = train.has("loraplus_lr_ratio");
  lora.kernels = read_kernels(sources, lora);
  return lora;
}

// loaders/model.py, ModelLoader._set_quantization_config.
Quantization read_quantization(const Sources& sources, DType dtype) {
  const Fields train(sources.train);
  const Quantization& own = sources.model->quantization;
  const std::string adapter = train.text("adapter");
  train.choice("nf4_backend", {"bitsandbytes"});
  if (own.method == Quantization::Method::dequantized &&
      !(train.has("model_quantization_config") &&
        train.section("model_quantization_config_kwargs").flag("dequantize"))) {
    train.fail(
        "base_model",
        "training its quantized weights is not modelled; name their format in model_quantization_config, and set "
        "dequantize: true in model_quantization_config_kwargs");
  }
  if (own.packs() && adapter.empty()) train.fail("base_model", "its quantized weights train only with an adapter");
  if (own.method != Quantization::Method::none) return own;
  if (train.has("model_quantization_config") && !train.section("model_quantization_config_kwargs").flag("dequantize")) {
    train.fail("model_quantization_config", "not modelled without dequantize: true");
  }
  if (train.flag("load_in_4bit") != (adapter == "qlora")) {
    train.fail("load_in_4bit", "Axolotl loads 4-bit weights only with both load_in_4bit: true and adapter: qlora");
  }
  if (train.flag("load_in_8bit") && adapter != "lora") train.fail("load_in_8bit", "it needs adapter: lora");
  if (train.flag("load_in_8bit")) return {.method = Quantization::Method::bnb8, .bits = 8, .compute_dtype = dtype};
  return adapter == "qlora" ? read_4_bits(train, dtype) : own;
}

}  // namespace memplan::axolotl
