#include "trainers/swift/trainer.hpp"

#include <nlohmann/json.hpp>

#include "trainers/common/back_end_edits.hpp"
#include "trainers/common/find_model.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/swift/back_ends.hpp"
#include "trainers/swift/base_trainer.hpp"
#include "trainers/swift/defaults.hpp"
#include "trainers/swift/job.hpp"
#include "trainers/swift/keys.hpp"
#include "trainers/swift/launch.hpp"
#include "trainers/swift/megatron/launch.hpp"
#include "trainers/swift/scenario.hpp"
#include "trainers/swift/starter.hpp"

namespace memplan::swift {
namespace {

void find_adapter(const Fields& train, const ConfigFolder& folder, Sources& sources) {
  constexpr const char* kKey = "adapters";
  const std::vector<std::string> paths = train.list(kKey);
  if (paths.empty() || train.text("tuner_type") == "full") return;
  if (paths.size() > 1) train.fail(kKey, "ms-swift goes on training only one");
  if (const std::optional<Document> saved = folder.find(paths.front() + "/adapter_config.json")) {
    sources.others[kAdapter] = *saved;
    return;
  }
  if (!train.has("lora_rank")) {
    train.fail(kKey,
               "it has no adapter_config.json here, and its rank decides the memory; copy that file here, or give its "
               "lora_rank and target_modules");
  }
  sources.warnings.push_back({"adapter_assumed", paths.front() +
                                                     " has no adapter_config.json here, so it is taken to have this "
                                                     "config's lora_rank and target_modules"});
}

class Swift final : public BaseTrainer {
 public:
  std::string name() const override { return "ms-swift"; }
  const KeyTable& keys() const override { return train_keys(); }
  std::optional<Program> find_program(std::span<const std::string> words) const override {
    const std::optional<Program> program = find_cli(words);
    return program ? program : megatron::find_cli(words);
  }
  Scenario resolve(const Sources& sources) const override { return read_scenario(sources); }

  Count fewest_ranks(const Sources& sources) const override {
    return Fields(sources.train).count("sequence_parallel_size", 1, {1, kMostRanks});
  }

  Sources apply(Sources sources, const Settings& settings) const override {
    if (settings.cutoff) sources.train.erase("packing_length");  // It would be a second cutoff.
    if (settings.drops_quantization) sources.train.erase("quant_method");
    // The default would change with the devices, and the planner takes it to stay.
    if (settings.devices || settings.mended_hazard == kKtoAccumulation) spell_out_accumulation(sources);
    return TransformersTrainer::apply(std::move(sources), settings);
  }

  Sources made_starter(Sources sources, TuningMethod method, const Host& /*host*/) const override {
    return starter_for(std::move(sources), method);
  }

  Sources made_launchable(Sources sources, const Job& job) const override {
    // These are the defaults. They say whose config this is, and for which command, when it is read on its own.
    const auto spell_out = [&](const char* key, const char* value) {
      if (!Fields(sources.train).has(key)) sources.train.set(key, value);
    };
    spell_out("tuner_type", "lora");
    if (job.is<Dpo>()) spell_out("rlhf_type", "dpo");
    let_trainer_size_batches(sources);
    if (!job.fsdp()) sources.accelerate.reset();  // The plan names its DeepSpeed file in the training config.
    return sources;
  }

  std::string key_of(Setting setting) const override {
    switch (setting) {
      case Setting::model: return "model";
      case Setting::objective: return "rlhf_type";
      case Setting::tuning: return "tuner_type";
      case Setting::quantization: return "quant_bits";
      case Setting::lora_targets: return "target_modules";
      case Setting::whole_modules: return "modules_to_save";
      case Setting::trained_modules: return kFrozenNames;
      case Setting::frozen_language_model: return "freeze_llm";
      case Setting::cutoff: return "max_length";
      case Setting::image_size: return "max_pixels";
      case Setting::preprocessing_workers: return "dataset_num_proc";
      case Setting::attention: return "attn_impl";
      default: return TransformersTrainer::key_of(setting);
    }
  }

  std::vector<std::string> packages(const Sources& sources) const override {
    const Fields train(sources.train);
    std::vector<std::string> needed;
    if (sources.deepspeed) needed.emplace_back("deepspeed");
    if (sources.hardware.device.platform == Platform::cuda && train.text("attn_impl").starts_with("flash")) {
      needed.emplace_back("flash-attn");
    }
    if (train.flag("use_liger_kernel")) add_liger_packages(sources, needed);
    if (train.text("quant_method") == "bnb" || train.text("optim").ends_with("bit")) {
      needed.emplace_back("bitsandbytes");
    }
    if (sources.model->vision && sources.model->vision->places_patches()) needed.emplace_back("qwen-vl-utils");
    return needed;
  }

  std::vector<OutputFile> launch_files(const Sources& sources, const std::string& folder,
                                       const Host& host) const override {
    return files_of(sources, folder, host);
  }

 private:
  static void spell_out_accumulation(Sources& sources) {
    constexpr const char* kKey = "gradient_accumulation_steps";
    if (!Fields(sources.train).has(kKey)) sources.train.set(kKey, default_accumulation(sources));
  }

  std::string command_for(const Document& train, const std::string& given) const override {
    return command_of(train, given);
  }

  void read_own_documents(const Request& request, const ConfigFolder& folder, Sources& sources) const override {
    const Fields train(sources.train);
    if (train.has("ref_model")) {
      sources.reference = std::make_shared<ModelSpec>(
          find_model(train, "ref_model", folder, sources.environment, request.assumed_family, sources.warnings));
    }
    find_adapter(train, folder, sources);
    if (const std::optional<Document> file = find_fsdp_file(sources, folder)) sources.others[kFsdpFile] = *file;
  }

  std::optional<Document> find_deepspeed(const Fields& fields, const char* key, const ConfigFolder& folder,
                                         Sources& sources) const override {
    const std::optional<Document> stock = stock_zero(fields.text(key), sources.stack);
    return stock ? stock : TransformersTrainer::find_deepspeed(fields, key, folder, sources);
  }

  void set_recompute(Sources& sources, Recompute recompute) const override {
    sources.train.set("gradient_checkpointing", recompute != Recompute::off);
  }

  void set_attention(Sources& sources, Attention attention) const override {
    sources.train.set("attn_impl", attention == Attention::flash  ? "flash_attn"
                                   : attention == Attention::sdpa ? "sdpa"
                                                                  : "eager");
  }

  void concede(Sources& sources, Concession concession) const override {
    switch (concession) {
      case Concession::eight_bit_optimizer: return sources.train.set("optim", "adamw_8bit");
      case Concession::lora: return sources.train.set("tuner_type", "lora");
      case Concession::packing: set_attention(sources, Attention::flash); return sources.train.set("packing", true);
      case Concession::four_bit_weights: break;
    }
    sources.train.set("quant_method", "bnb");
    sources.train.set("quant_bits", 4);
  }
};

}  // namespace

const TransformersTrainer& trainer() {
  static const Swift kTrainer;
  return kTrainer;
}

}  // namespace memplan::swift
