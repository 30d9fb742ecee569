#include "trainers/transformers/trainer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "model_specs/families/catalog.hpp"
#include "trainers/common/back_end_edits.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/transformers/job.hpp"
#include "trainers/transformers/keys.hpp"
#include "trainers/transformers/launch.hpp"
#include "trainers/transformers/scenario.hpp"

namespace memplan::own_script {
namespace {

// Those of the command and of its config. Nearly every script takes the model's name, too.
Document taken_flags(const Request& request, const Document& config) {
  std::vector<std::string> keys = Fields(config).keys();
  for (const std::string& text : request.pasted_overrides) keys.push_back(text.substr(0, text.find('=')));
  if (!request.launch.is_pasted) keys.emplace_back("model_name_or_path");
  const std::map<std::string, std::string> names = train_keys().renamed();
  Document taken;
  for (const std::string& key : keys) {
    if (!train_keys().treats_as(key, "option")) taken.set(names.contains(key) ? names.at(key) : key, true);
  }
  return taken;
}

class OwnScript final : public TransformersTrainer {
 public:
  std::string id() const override { return "transformers"; }
  std::string name() const override { return "transformers"; }
  const KeyTable& keys() const override { return train_keys(); }
  std::optional<Program> find_program(std::span<const std::string> /*words*/) const override { return std::nullopt; }
  Scenario resolve(const Sources& sources) const override { return read_scenario(sources); }

  Sources read(const Request& request, const Document& config, const Document& overrides,
               const Host& host) const override {
    Document known_config = config;
    Document known_overrides = overrides;
    const std::vector<std::string> harmless =
        Fields(Fields(overrides).has("harmless") ? overrides : config).list("harmless");
    Document passed = take_unknown_keys(known_config, harmless);
    passed.update(take_unknown_keys(known_overrides, harmless));
    Sources sources = TransformersTrainer::read(request, known_config, known_overrides, host);
    sources.others[kTaken] = taken_flags(request, config);
    sources.others[kPassed] = passed;
    if (!passed.root().empty()) {
      sources.warnings.push_back(
          {"unknown_key", fmt::format("{}: passed on to the script, and taken to leave memory alone",
                                      fmt::join(Fields(passed).keys(), ", "))});
    }
    return sources;
  }

  Sources made_starter(Sources sources, TuningMethod method, const Host& /*host*/) const override {
    const Document given = sources.train;
    const Fields own(given);
    for (const char* key : {"use_lora", "load_in_4bit", "load_in_8bit", "bits"}) {
      if (own.has(key)) own.fail(key, "explore sets this for each method; choose one with --method instead");
    }
    const auto fill_in = [&](const char* key, const Json& value) {
      if (!own.has(key)) sources.train.set(key, value);
    };
    const std::string name = own.text("model_name_or_path");
    if (sources.model->source == "catalog" && name.find('/') == std::string::npos && !hub_id_of(name).empty()) {
      sources.train.set("model_name_or_path", hub_id_of(name));
    }
    const bool has_bf16 = sources.hardware.device.has_bf16 && !own.flag("fp16");
    fill_in("use_lora", method != TuningMethod::full);
    fill_in("dtype", method == TuningMethod::full ? "float32" : has_bf16 ? "bfloat16" : "float16");
    if (method == TuningMethod::qlora && !sources.model->quantization.packs()) fill_in("load_in_4bit", true);
    if (method != TuningMethod::full) {
      fill_in("lora_r", 8);
      fill_in("lora_dropout", 0.0);
    }
    if (!says_length(own)) fill_in("max_length", 2048);
    fill_in("output_dir", fmt::format("saves/{}", name_of(method)));
    fill_in("per_device_train_batch_size", 1);
    fill_in("gradient_accumulation_steps", 8);
    fill_in("gradient_checkpointing", true);
    if (!own.has("bf16") && !own.has("fp16")) fill_in(has_bf16 ? "bf16" : "fp16", true);
    return sources;
  }

  Sources made_launchable(Sources sources, const Job& job) const override {
    let_trainer_size_batches(sources);
    if (!job.fsdp()) sources.accelerate.reset();  // The script gets the plan's DeepSpeed file as a flag.
    return sources;
  }

  std::string key_of(Setting setting) const override {
    switch (setting) {
      case Setting::tuning: return "use_lora";
      case Setting::quantization: return "load_in_4bit";
      case Setting::lora_targets: return "lora_target_modules";
      case Setting::whole_modules: return "modules_to_save";
      case Setting::cutoff: return "max_length";
      case Setting::image_size: return "max_pixels";
      case Setting::attention: return "attn_implementation";
      case Setting::packing: return "";
      default: return TransformersTrainer::key_of(setting);
    }
  }

  std::string advice(Advice topic) const override {
    switch (topic) {
      case Advice::on_misread_positions: return "use transformers 5.4, or SDPA";
      case Advice::on_all_linear_layers: return "use all-linear";
    }
    return "";
  }

  std::vector<std::string> packages(const Sources& sources) const override {
    const Fields train(sources.train);
    std::vector<std::string> needed;
    if (sources.deepspeed) needed.emplace_back("deepspeed");
    if (sources.hardware.device.platform == Platform::cuda && asks_for_flash_attention(train)) {
      needed.emplace_back("flash-attn");
    }
    if (train.flag("use_liger_kernel")) add_liger_packages(sources, needed);
    if (train.text("optim").ends_with("bit") || (quantized_bits(train) > 0 && !sources.model->quantization.packs())) {
      needed.emplace_back("bitsandbytes");
    }
    return needed;
  }

  std::vector<std::string> keys_to_add(const Sources& sources) const override {
    std::vector<std::string> needed = unexpanded_keys(sources.train);
    for (const std::string& key : unexpanded_keys(sources.others.at(kPassed))) needed.push_back(key);
    return needed;
  }

  std::vector<OutputFile> launch_files(const Sources& sources, const std::string& folder,
                                       const Host& host) const override {
    return files_of(sources, folder, host);
  }

 private:
  const TrainerReleases& releases() const override {
    static const TrainerReleases kReleases = TrainerReleases::of_transformers();
    return kReleases;
  }

  void read_own_documents(const Request& /*request*/, const ConfigFolder& /*folder*/,
                          Sources& /*sources*/) const override {}
  PictureLimits picture_limits(const Sources& sources) const override { return read_picture_limits(sources); }
  UnseenData unseen_data(const Sources& sources) const override {
    return {.is_streamed = Fields(sources.train).flag("streaming")};
  }

  void set_recompute(Sources& sources, Recompute recompute) const override {
    sources.train.set("gradient_checkpointing", recompute != Recompute::off);
  }

  // A plan cannot change what the script's code decides.
  void set_attention(Sources& sources, Attention attention) const override {
    if (is_flag(sources, "attn_implementation")) {
      sources.train.set("attn_implementation", attention == Attention::flash  ? "flash_attention_2"
                                               : attention == Attention::sdpa ? "sdpa"
                                                                              : "eager");
    } else if (is_flag(sources, "use_flash_attn")) {
      sources.train.set("use_flash_attn", attention == Attention::flash);
    }
  }

  void concede(Sources& sources, Concession concession) const override {
    switch (concession) {
      case Concession::eight_bit_optimizer: return sources.train.set("optim", "adamw_8bit");
      case Concession::four_bit_weights:
        return is_flag(sources, "bits") ? sources.train.set("bits", 4) : sources.train.set("load_in_4bit", true);
      case Concession::lora: return sources.train.set("use_lora", true);
      case Concession::packing: return;
    }
  }
};

}  // namespace

const TransformersTrainer& trainer() {
  static const OwnScript kTrainer;
  return kTrainer;
}

}  // namespace memplan::own_script
