#include "trainers/llamafactory/trainer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "trainers/common/back_end_edits.hpp"
#include "trainers/common/deepspeed.hpp"
#include "trainers/common/find_model.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/common/megatron.hpp"
#include "trainers/common/schedule.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/llamafactory/adapter.hpp"
#include "trainers/llamafactory/hazards.hpp"
#include "trainers/llamafactory/job.hpp"
#include "trainers/llamafactory/keys.hpp"
#include "trainers/llamafactory/launch.hpp"
#include "trainers/llamafactory/media.hpp"
#include "trainers/llamafactory/megatron.hpp"
#include "trainers/llamafactory/megatron_edits.hpp"
#include "trainers/llamafactory/releases.hpp"
#include "trainers/llamafactory/scenario.hpp"
#include "trainers/llamafactory/starter.hpp"

namespace memplan::llamafactory {
namespace {

// What the job finds of earlier runs, and takes up unasked.
void find_earlier_work(const Request& request, const ConfigFolder& folder, Sources& sources) {
  const Fields train(sources.train);
  const auto located = [&](const char* key) { return train.text(key).empty() ? "" : folder.locate(train.text(key)); };
  // hparams/parser.py, get_train_args.
  const bool can_resume = train.text("stage") != "rm" || train.text("finetuning_type", "lora") == "lora";
  const bool resumes_last = train.has("resume_from_checkpoint") ? train.text("resume_from_checkpoint") == "true"
                                                                : !train.is_active("overwrite_output_dir");
  if (can_resume && resumes_last) sources.checkpoint = last_checkpoint(located("output_dir"), folder.host);
  if (!sources.checkpoint.empty()) {
    sources.warnings.push_back(
        {"resumes_from_checkpoint", "the job resumes from " + sources.checkpoint +
                                        ", so a plan keeps what that needs; overwrite_output_dir: true starts afresh"});
  }
  // data/loader.py, get_dataset.
  if (folder.host.list(located("tokenized_path")).empty()) return;
  if (!request.tokens && request.lengths.empty()) {
    train.fail("tokenized_path",
               "its samples are taken as they are, whatever cutoff_len says; give their lengths with --lengths, or the "
               "longest with --tokens");
  }
  sources.others[kTokenized] = Document();
}

class LlamaFactory final : public TransformersTrainer {
 public:
  std::string id() const override { return "llamafactory"; }
  std::string name() const override { return "LLaMA-Factory"; }
  const KeyTable& keys() const override { return train_keys(); }
  std::optional<Program> find_program(std::span<const std::string> words) const override { return find_cli(words); }

  Scenario resolve(const Sources& sources) const override { return read_scenario(sources); }
  bool uses_megatron(const Sources& sources) const override { return asks_for_megatron(sources); }

  Sources apply(Sources sources, const Settings& settings) const override {
    if (settings.megatron_switches) move_to_megatron(sources, *settings.megatron_switches);
    if (settings.layout) set_layout(sources, *settings.layout);
    mend_hazard(settings.mended_hazard, sources);
    // Saved tokens would be taken as they are, whatever the cutoff.
    if (settings.cutoff && Fields(sources.train).has("tokenized_path")) {
      sources.train.erase("tokenized_path");
      sources.others.erase(kTokenized);
    }
    return TransformersTrainer::apply(std::move(sources), settings);
  }

  Sources made_starter(Sources sources, TuningMethod method, const Host& host) const override {
    return starter_for(std::move(sources), method, host);
  }

  Sources made_launchable(Sources sources, const Job& job) const override {
    sources.train.set("do_train", true);
    for (const char* key : {"max_source_length", "max_target_length"}) {
      if (!Fields(sources.train).mentions(key)) continue;
      sources.train.erase(key);
      sources.train.set("cutoff_len", job.cutoff);
    }
    let_trainer_size_batches(sources);
    // The plan names its DeepSpeed file in the training config, and has no use for another launcher then.
    if (!job.fsdp()) sources.accelerate.reset();
    if (sources.launch.launcher != Launcher::trainers && !sources.accelerate) {
      sources.environment["OPTIM_TORCH"] = "0";  // The allocator then stays as it was.
    }
    sources.launch = {.placement = sources.launch.placement, .unknown_variables = sources.launch.unknown_variables};
    if (job.megatron()) sources.environment["USE_MCA"] = "1";
    return sources;
  }

  std::string key_of(Setting setting) const override {
    switch (setting) {
      case Setting::objective: return "stage";
      case Setting::reentrant_checkpoints: return "use_reentrant_gc";
      case Setting::tuning: return "finetuning_type";
      case Setting::quantization: return "quantization_bit";
      case Setting::lora_targets: return "lora_target";
      case Setting::whole_modules: return "additional_target";
      case Setting::frozen_language_model: return "freeze_language_model";
      case Setting::trained_layers: return "freeze_trainable_layers";
      case Setting::trained_modules: return "freeze_trainable_modules";
      case Setting::trained_extra_modules: return "freeze_extra_modules";
      case Setting::cutoff: return "cutoff_len";
      case Setting::image_size: return "image_max_pixels";
      case Setting::preprocessing_workers: return "preprocessing_num_workers";
      case Setting::attention: return "flash_attn";
      case Setting::liger: return "enable_liger_kernel";
      case Setting::checkpointing: return "disable_gradient_checkpointing";
      case Setting::offloaded_checkpoints: return "use_unsloth_gc";
      case Setting::megatron: return "USE_MCA";
      default:
        return megatron_key_of(setting).empty() ? TransformersTrainer::key_of(setting) : megatron_key_of(setting);
    }
  }

  std::string advice(Advice topic) const override {
    switch (topic) {
      case Advice::on_misread_positions: return "use LLaMA-Factory 0.9.5, or flash_attn: sdpa";
      case Advice::on_all_linear_layers: return "use all";
    }
    return "";
  }

  bool covers(const std::string& kept, const std::string& changed) const override {
    return TransformersTrainer::covers(kept, changed) ||
           ((changed == key_of(Setting::offloaded_checkpoints) || changed == key_of(Setting::reentrant_checkpoints)) &&
            canonical(kept) == key_of(Setting::checkpointing)) ||
           (kept == "tokenized_path" && changed == key_of(Setting::cutoff));
  }

  std::vector<std::string> packages(const Sources& sources) const override { return packages_for(sources); }

  std::vector<std::string> keys_to_add(const Sources& sources) const override {
    std::vector<std::string> needed = {"dataset", "output_dir"};
    if (sources.model->uses_remote_code && Release(sources.stack).asks_before_remote_code()) {
      needed.emplace_back("trust_remote_code");
    }
    std::erase_if(needed, [&](const std::string& key) { return Fields(sources.train).has(key); });
    std::ranges::copy(unexpanded_keys(sources.train), std::back_inserter(needed));
    return needed;
  }

  std::vector<OutputFile> launch_files(const Sources& sources, const std::string& folder,
                                       const Host& host) const override {
    return plan_folder(sources, keys(), launch_script(sources), folder, host);
  }

 private:
  const TrainerReleases& releases() const override { return known_releases(); }

  void read_own_documents(const Request& request, const ConfigFolder& folder, Sources& sources) const override {
    const Fields train(sources.train);
    if (const std::string& key = sources.train.repeated_key();
        !key.empty() && Release(sources.stack).refuses_repeated_keys()) {
      train.fail(key, "it is set twice, which LLaMA-Factory refuses; keep one of them");
    }
    if (!is_chat(sources)) find_earlier_work(request, folder, sources);
    if (train.has("ref_model")) {
      sources.reference = std::make_shared<ModelSpec>(
          find_model(train, "ref_model", folder, sources.environment, request.assumed_family, sources.warnings));
    }
    if (const std::optional<Document> adapter = find_adapter(train, folder, is_chat(sources), sources.warnings)) {
      sources.others[kAdapter] = *adapter;
    }
    if (const std::optional<Document> section = folder.find_section(train, kAdditionalConfigs)) {
      sources.others[kAdditionalConfigs] = *section;
    }
  }

  // A missing file is taken for the stock one of its name, unless its folder is the user's own.
  std::optional<Document> find_deepspeed(const Fields& fields, const char* key, const ConfigFolder& folder,
                                         Sources& sources) const override {
    const std::filesystem::path path = fields.is_section(key) ? "" : fields.text(key);
    const std::string place = path.parent_path();
    const bool is_stock_folder = place.empty() || place.ends_with("examples/deepspeed") || place.ends_with("cache");
    for (const auto& [stage, offloads] : {std::pair{0, false}, {2, false}, {2, true}, {3, false}, {3, true}}) {
      Document stock = stock_deepspeed(stage, offloads);
      if (!is_stock_folder || path.filename() != stock.source() || folder.find(path)) continue;
      if (!Release(sources.stack).stock_files_wait_for_collectives()) stock.set("zero_optimization.overlap_comm", true);
      sources.warnings.push_back(
          {"stock_deepspeed_assumed", path.string() + " is not here, so LLaMA-Factory's file of that name is assumed"});
      return stock;
    }
    return TransformersTrainer::find_deepspeed(fields, key, folder, sources);
  }

  PictureLimits picture_limits(const Sources& sources) const override {
    return sources.model->vision ? read_picture_limits(Fields(sources.train), *sources.model->vision) : PictureLimits();
  }

  UnseenData unseen_data(const Sources& sources) const override {
    return {takes_pictures(sources), Fields(sources.train).flag("streaming")};
  }

  std::vector<std::string> switches() const override {
    std::vector<std::string> keys = TransformersTrainer::switches();
    keys.insert(keys.end(), {"enable_liger_kernel", "use_unsloth_gc", "use_reentrant_gc", "trust_remote_code"});
    return keys;
  }

  void set_reentry(Sources& sources, bool reenters) const override {
    if (Fields(sources.train).flag("gradient_checkpointing")) {
      return TransformersTrainer::set_reentry(sources, reenters);
    }
    sources.train.set("use_reentrant_gc", reenters);
  }

  void set_recompute(Sources& sources, Recompute recompute) const override {
    if (asks_for_megatron(sources)) return set_recomputation(sources, recompute != Recompute::off);
    Document& train = sources.train;
    if (const bool disables = recompute == Recompute::off;
        disables != Fields(train).flag("disable_gradient_checkpointing")) {
      train.set("disable_gradient_checkpointing", disables);
      train.erase("gradient_checkpointing");
    }
    if (const bool offloads = recompute == Recompute::offloaded; offloads != Fields(train).flag("use_unsloth_gc")) {
      train.set("use_unsloth_gc", offloads);
    }
  }

  void set_batch(Sources& sources, const Settings::Batch& batch) const override {
    if (asks_for_megatron(sources)) return set_megatron_batch(sources, batch);
    TransformersTrainer::set_batch(sources, batch);
  }

  void set_attention(Sources& sources, Attention attention) const override {
    sources.train.set("flash_attn", attention == Attention::flash  ? "fa2"
                                    : attention == Attention::sdpa ? "sdpa"
                                                                   : "disabled");
  }

  void concede(Sources& sources, Concession concession) const override {
    switch (concession) {
      case Concession::eight_bit_optimizer: return sources.train.set("optim", "adamw_8bit");
      case Concession::lora: return sources.train.set("finetuning_type", "lora");
      case Concession::packing: return sources.train.set("packing", true);
      case Concession::four_bit_weights:
        sources.train.erase("quantization_method");  // Its default is bitsandbytes, whose name has changed.
        return sources.train.set("quantization_bit", 4);
    }
  }

  std::string canonical(std::string key) const override {
    key = TransformersTrainer::canonical(std::move(key));
    return key == "gradient_checkpointing" ? key_of(Setting::checkpointing) : key;
  }
};

}  // namespace

const TransformersTrainer& trainer() {
  static const LlamaFactory kTrainer;
  return kTrainer;
}

}  // namespace memplan::llamafactory
