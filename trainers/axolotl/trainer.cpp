#include "trainers/axolotl/trainer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "model_specs/families/catalog.hpp"
#include "trainers/axolotl/adapter.hpp"
#include "trainers/axolotl/checks.hpp"
#include "trainers/axolotl/config.hpp"
#include "trainers/axolotl/fsdp.hpp"
#include "trainers/axolotl/job.hpp"
#include "trainers/axolotl/launch.hpp"
#include "trainers/axolotl/scenario.hpp"
#include "trainers/common/back_end_edits.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/common/schedule.hpp"

namespace memplan::axolotl {
namespace {

void fill_in(Sources& sources, const char* key, const Json& value) {
  if (!Fields(sources.train).has(key)) sources.train.set(key, value);
}

void add_adapter(Sources& sources) {
  sources.train.erase(kUnfrozen);
  fill_in(sources, "adapter", "lora");
  fill_in(sources, "lora_r", 8);
  fill_in(sources, "lora_alpha", 16);
  fill_in(sources, "lora_dropout", 0);
  if (!Fields(sources.train).has("lora_target_modules")) fill_in(sources, "lora_target_linear", true);
}

void add_liger(Sources& sources) {
  std::vector<std::string> plugins = Fields(sources.train).list("plugins");
  if (std::ranges::count(plugins, kLigerPlugin) == 0) plugins.emplace_back(kLigerPlugin);
  sources.train.set("plugins", plugins);
  sources.train.erase("liger_cross_entropy");
  for (const char* key : {"liger_rope", "liger_rms_norm", "liger_glu_activation"}) fill_in(sources, key, true);
}

// With `auto`, ZeRO-3 would build the model in fp32.
void name_precision(Sources& sources) {
  const std::optional<DType> precision = read_mixed_precision(sources);
  sources.deepspeed->set("bf16.enabled", precision == DType::bf16);
  sources.deepspeed->set("fp16.enabled", precision == DType::fp16);
}

class Axolotl final : public TransformersTrainer {
 public:
  std::string id() const override { return "axolotl"; }
  std::string name() const override { return "Axolotl"; }
  const KeyTable& keys() const override { return train_keys(); }
  std::optional<Program> find_program(std::span<const std::string> words) const override { return find_cli(words); }
  Scenario resolve(const Sources& sources) const override { return read_scenario(sources); }

  // Axolotl sets the launcher's precision itself (utils/trainer.py, prepare_optim_env).
  Sources read(const Request& request, const Document& config, const Document& overrides,
               const Host& host) const override {
    Sources sources = TransformersTrainer::read(request, config, overrides, host);
    for (const char* key : {"bf16", "fp16"}) {
      if (!Fields(config).mentions(key) && !Fields(overrides).mentions(key)) sources.train.erase(key);
    }
    set_own_allocator(request.command != kModule, sources);
    return sources;
  }

  Count fewest_ranks(const Sources& sources) const override {
    Count ranks = 1;
    for (const char* key : {"dp_shard_size", "dp_replicate_size", "context_parallel_size"}) {
      ranks = std::min(ranks * Fields(sources.train).count(key, 1, {1, kMostRanks}), kMostRanks);
    }
    return ranks;
  }

  Sources apply(Sources sources, const Settings& settings) const override {
    const std::string& hazard = settings.mended_hazard;
    const bool edits_fsdp = (settings.sharding && settings.sharding->fsdp_version > 0) || hazard.starts_with("fsdp");
    if (edits_fsdp) sources = with_fsdp_in_launcher(std::move(sources));
    if (hazard == kRemovedFsdp) move_to_fsdp2(sources);
    sources = TransformersTrainer::apply(std::move(sources), settings);
    if (edits_fsdp) sources = with_fsdp_in_config(std::move(sources));
    if (Fields(sources.train)
            .has("optim")) {  // The mending that all trainers share has written TrainingArguments' key.
      sources.train.set("optimizer", Fields(sources.train).text("optim"));
      sources.train.erase("optim");
    }
    if (hazard == kKernelsFail) {
      fill_in(sources, "lora_mlp_kernel", true);
      for (const char* key : {"lora_qkv_kernel", "lora_o_kernel"}) sources.train.set(key, false);
    }
    if (settings.adds_liger) add_liger(sources);
    if (settings.sharding && settings.sharding->stage == 3 && sources.deepspeed) name_precision(sources);
    if (settings.batch) sources.train.erase("batch_size");
    if (settings.drops_quantization) {
      sources.train.erase("load_in_8bit");
      sources.train.set("adapter", "lora");
    }
    return sources;
  }

  Sources made_starter(Sources sources, TuningMethod method, const Host& /*host*/) const override {
    const Document given = sources.train;
    const Fields own(given);
    for (const char* key : {"adapter", "load_in_4bit", "load_in_8bit"}) {
      if (own.has(key)) own.fail(key, "explore sets this for each method; choose one with --method instead");
    }
    const std::string name = own.text("base_model");
    const bool is_bare = sources.model->source == "catalog" && name.find('/') == std::string::npos;
    if (is_bare && !hub_id_of(name).empty()) sources.train.set("base_model", hub_id_of(name));
    if (sources.model->uses_remote_code) fill_in(sources, "trust_remote_code", true);
    if (method != TuningMethod::full) add_adapter(sources);
    if (method == TuningMethod::qlora && !sources.model->quantization.packs()) {
      concede(sources, Concession::four_bit_weights);
    }
    if (sources.hardware.device.platform == Platform::ascend && method != TuningMethod::full) {
      fill_in(sources, "lora_mlp_kernel", false);
    }
    // Axolotl's own examples train on this dataset.
    fill_in(sources, "datasets", Json::array({{{"path", "mhenrichsen/alpaca_2k_test"}, {"type", "alpaca"}}}));
    fill_in(sources, "output_dir", fmt::format("outputs/{}/{}", sources.model->name, name_of(method)));
    fill_in(sources, "sequence_len", 2048);
    fill_in(sources, "micro_batch_size", 1);
    fill_in(sources, "gradient_accumulation_steps", 8);
    fill_in(sources, "gradient_checkpointing", true);
    fill_in(sources, "learning_rate", method == TuningMethod::full ? 0.00001 : 0.0001);
    return sources;
  }

  Sources made_launchable(Sources sources, const Job& job) const override {
    // Before 0.19, Axolotl needs two of these three.
    fill_in(sources, "micro_batch_size", job.batch);
    if (!Fields(sources.train).has("batch_size")) fill_in(sources, "gradient_accumulation_steps", job.accumulation);
    let_trainer_size_batches(sources);
    sources.accelerate.reset();  // The plan names its DeepSpeed file in the training config.
    return sources;
  }

  std::string key_of(Setting setting) const override {
    switch (setting) {
      case Setting::model: return "base_model";
      case Setting::objective: return "rl";
      case Setting::tuning: return "adapter";
      case Setting::quantization: return "load_in_4bit";
      case Setting::optimizer: return "optimizer";
      case Setting::lora_targets: return "lora_target_modules";
      case Setting::whole_modules: return "lora_modules_to_save";
      case Setting::trained_modules: return kUnfrozen;
      case Setting::cutoff: return "sequence_len";
      case Setting::packing: return "sample_packing";
      case Setting::micro_batch: return "micro_batch_size";
      case Setting::eval_batch: return "eval_batch_size";
      case Setting::epochs: return "num_epochs";
      case Setting::image_size: return "image_size";
      case Setting::preprocessing_workers: return "dataset_num_proc";
      case Setting::eval_accumulation: return "";
      case Setting::attention: return "attn_implementation";
      case Setting::liger: return "liger_fused_linear_cross_entropy";
      case Setting::offloaded_checkpoints: return "activation_offloading";
      case Setting::fsdp: return "fsdp_config";
      case Setting::fsdp_host_loading: return "fsdp_config.cpu_ram_efficient_loading";
      default: return TransformersTrainer::key_of(setting);
    }
  }

  std::string advice(Advice topic) const override {
    switch (topic) {
      case Advice::on_misread_positions: return "use Axolotl 0.16 or later, or attn_implementation: sdpa";
      case Advice::on_all_linear_layers: return "set lora_target_linear: true";
    }
    return "";
  }

  // Axolotl brings Liger, bitsandbytes and torchao with it.
  std::vector<std::string> packages(const Sources& sources) const override {
    std::vector<std::string> needed;
    if (sources.deepspeed) needed.emplace_back("deepspeed");
    if (named_attention(Fields(sources.train)) == "flash_attention_2") needed.emplace_back("flash-attn");
    return needed;
  }

  std::vector<std::string> keys_to_add(const Sources& sources) const override {
    const Fields train(sources.train);
    std::vector<std::string> needed = unexpanded_keys(sources.train);
    if (!train.has("datasets") && !train.has("pretraining_dataset")) needed.emplace_back("datasets");
    if (!train.has("learning_rate")) needed.emplace_back("learning_rate");
    if (train.is_active("adapter") && !train.has("lora_alpha")) needed.emplace_back("lora_alpha");
    return needed;
  }

  std::vector<OutputFile> launch_files(const Sources& sources, const std::string& folder,
                                       const Host& host) const override {
    return files_of(sources, folder, host);
  }

 private:
  const TrainerReleases& releases() const override { return all_releases(); }
  bool launches_with_accelerate() const override { return true; }
  std::vector<std::string> switches() const override { return {}; }

  PictureLimits picture_limits(const Sources& sources) const override { return read_picture_limits(sources); }

  UnseenData unseen_data(const Sources& sources) const override {
    const Fields train(sources.train);
    return {takes_pictures(sources), train.flag("streaming") || train.is_active("pretraining_dataset")};
  }

  void read_own_documents(const Request& /*request*/, const ConfigFolder& folder, Sources& sources) const override {
    const Fields train(sources.train);
    if (train.flag("auto_resume_from_checkpoints") && !train.has("resume_from_checkpoint")) {
      const std::filesystem::path output =
          std::filesystem::path(folder.working) / train.text("output_dir", "model-out");
      sources.checkpoint = last_checkpoint(output, folder.host);
    }
    if (!train.is_active("lora_model_dir")) return;
    if (const std::optional<Document> saved = folder.find(train.text("lora_model_dir") + "/adapter_config.json")) {
      sources.others[kSavedAdapter] = *saved;
    }
  }

  std::optional<Document> find_deepspeed(const Fields& fields, const char* key, const ConfigFolder& folder,
                                         Sources& sources) const override {
    const std::string path = fields.is_section(key) ? "" : fields.text(key);
    std::optional<Document> stock = stock_deepspeed_file(path);
    if (!stock || folder.find(path)) return TransformersTrainer::find_deepspeed(fields, key, folder, sources);
    sources.warnings.push_back(
        {"stock_deepspeed_assumed", path + " is not here, so Axolotl's file of that name is assumed"});
    return stock;
  }

  std::string canonical(std::string key) const override {
    if (key == "micro_batch_size" || key == "batch_size") key = "gradient_accumulation_steps";
    if (key == "flash_attention" || key == "sdp_attention" || key == "eager_attention") key = "attn_implementation";
    if (key.starts_with("liger_")) key = "plugins";
    if (key == "fsdp" || key == "fsdp_version") key = "fsdp_config";
    return TransformersTrainer::canonical(std::move(key));
  }

  static void move_to_fsdp2(Sources& sources) {
    const std::string strategy =
        Fields(sources.accelerate.value()).section("fsdp_config").text("fsdp_sharding_strategy");
    sources.accelerate->set("fsdp_config.fsdp_version", 2);
    if (strategy == "shard_grad_op") sources.accelerate->set("fsdp_config.fsdp_reshard_after_forward", false);
  }

  void set_recompute(Sources& sources, Recompute recompute) const override {
    const bool offloads = recompute == Recompute::offloaded;
    sources.train.erase("activation_offloading");
    if (offloads && !since(sources, {0, 12})) {
      return sources.train.set("gradient_checkpointing", since(sources, {0, 8}) ? "offload" : "unsloth");
    }
    sources.train.set("gradient_checkpointing", recompute != Recompute::off);
    if (offloads) sources.train.set("activation_offloading", true);
  }

  // Before 0.17, only the switches tell Axolotl that the kernel keeps packed samples apart.
  void set_attention(Sources& sources, Attention attention) const override {
    for (const char* key : {"attn_implementation", "flash_attention", "sdp_attention", "eager_attention"}) {
      sources.train.erase(key);
    }
    const bool is_flash = attention == Attention::flash;
    const bool is_sdpa = attention == Attention::sdpa;
    if (since(sources, {0, 17})) {
      return sources.train.set("attn_implementation", is_flash ? "flash_attention_2" : is_sdpa ? "sdpa" : "eager");
    }
    sources.train.set(is_flash ? "flash_attention" : is_sdpa ? "sdp_attention" : "eager_attention", true);
  }

  void concede(Sources& sources, Concession concession) const override {
    switch (concession) {
      case Concession::eight_bit_optimizer:
        return sources.train.set("optimizer", fsdp_version(sources) == 2 ? "adamw_torch_8bit" : "adamw_bnb_8bit");
      case Concession::packing: return sources.train.set("sample_packing", true);
      case Concession::lora: return add_adapter(sources);
      case Concession::four_bit_weights: break;
    }
    sources.train.set("adapter", "qlora");
    sources.train.set("load_in_4bit", true);
    sources.train.erase("load_in_8bit");
  }
};

}  // namespace

const TransformersTrainer& trainer() {
  static const Axolotl kTrainer;
  return kTrainer;
}

}  // namespace memplan::axolotl
