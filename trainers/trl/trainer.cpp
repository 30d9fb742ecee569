#include "trainers/trl/trainer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/text.hpp"
#include "trainers/common/argument_types.hpp"
#include "trainers/common/back_end_edits.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/common/weights.hpp"
#include "trainers/trl/keys.hpp"
#include "trainers/trl/launch.hpp"
#include "trainers/trl/loading.hpp"
#include "trainers/trl/release.hpp"
#include "trainers/trl/scenario.hpp"
#include "trainers/trl/starter.hpp"

namespace memplan::trl {
namespace {

// A config with a key that TRL has dropped was written for an older release, whose losses need more memory. This gives
// the last release that has all its keys, and such a key; nothing if the newest has them, or none does.
std::optional<std::pair<std::string, std::string>> last_release_for(const Sources& sources,
                                                                    const TrainerReleases& releases) {
  std::vector<std::string> written = Fields(sources.train).keys();
  for (const std::string& old_name : sources.old_names) {
    std::ranges::replace(written, train_keys().renamed().at(old_name), old_name);
  }
  std::string dropped;
  for (const auto& release : std::vector(releases.all.rbegin(), releases.all.rend())) {
    const auto lacked = std::ranges::find_if(written, [&](const std::string& key) {
      const std::span<const Argument> arguments = train_keys().arguments(key);
      return arguments.size() == 1 && arguments[0].library == "trl" &&
             !arguments[0].is_in(parse_version(release.version));
    });
    if (lacked == written.end()) {
      return dropped.empty() ? std::nullopt : std::optional(std::pair(release.version, dropped));
    }
    dropped = *lacked;
  }
  return std::nullopt;
}

class Trl final : public TransformersTrainer {
 public:
  std::string id() const override { return "trl"; }
  std::string name() const override { return "TRL"; }
  const KeyTable& keys() const override { return train_keys(); }
  std::optional<Program> find_program(std::span<const std::string> words) const override { return find_cli(words); }
  Scenario resolve(const Sources& sources) const override { return read_scenario(sources); }

  Sources read(const Request& request, const Document& config, const Document& overrides,
               const Host& host) const override {
    Document train = keys().with_present_names(config);
    train.update(keys().with_present_names(overrides));
    const std::string asked = request.command.substr(0, request.command.find('.'));
    Request launched = request;
    launched.command = command_of(train, asked);
    const std::string launcher_key = take_launcher_keys(train, launched);
    // The old names are put back, since they say which release the config is for.
    train = with_parsed_text(train, keys());
    for (const std::string& old_name : old_names_in(config, overrides)) {
      train.rename(keys().renamed().at(old_name), old_name);
    }
    Sources sources = TransformersTrainer::read(launched, train, {}, host);
    if (!launcher_key.empty() && !sources.command.empty() &&
        (request.command.ends_with(".py") || !Release(sources).passes_launcher_keys())) {
      throw InputError(fmt::format(
          "{}: only `trl sft` from 0.18 on, and the other commands from 0.29 on, hand this to the launcher; give it to "
          "`accelerate launch`, with `-m trl.scripts.{}`",
          launcher_key, sources.command));
    }
    return sources;
  }

  Sources apply(Sources sources, const Settings& settings) const override {
    if (settings.cutoff) sources.train.erase("max_completion_length");  // It would be a second cutoff.
    return TransformersTrainer::apply(std::move(sources), settings);
  }

  Sources made_starter(Sources sources, TuningMethod method, const Host& /*host*/) const override {
    return starter_for(std::move(sources), method);
  }

  Sources made_launchable(Sources sources, const Job& job) const override {
    // These are TRL's defaults. They say whose config this is, and for which command, when it is read on its own.
    const auto spell_out = [&](const char* key, const Json& value) {
      if (!Fields(sources.train).has(key)) sources.train.set(key, value);
    };
    spell_out("use_peft", false);
    if (job.is<Supervised>()) spell_out("dataset_text_field", "text");
    if (job.is<Dpo>()) spell_out("beta", 0.1);
    if (job.is<Kto>()) spell_out("desirable_weight", 1.0);
    if (job.is<RewardModelling>()) spell_out("center_rewards_coefficient", nullptr);

    let_trainer_size_batches(sources);
    if (!job.fsdp()) sources.accelerate.reset();  // The plan names its DeepSpeed file in the training config.
    return sources;
  }

  std::string key_of(Setting setting) const override {
    switch (setting) {
      case Setting::tuning: return "use_peft";
      case Setting::quantization: return "load_in_4bit";
      case Setting::lora_targets: return "lora_target_modules";
      case Setting::whole_modules: return "lora_modules_to_save";
      case Setting::cutoff: return "max_length";
      case Setting::preprocessing_workers: return "dataset_num_proc";
      case Setting::attention: return "attn_implementation";
      default: return TransformersTrainer::key_of(setting);
    }
  }

  std::string advice(Advice topic) const override {
    switch (topic) {
      case Advice::on_misread_positions: return "use transformers 5.4, or attn_implementation: sdpa";
      case Advice::on_all_linear_layers: return "use all-linear";
    }
    return "";
  }

  std::vector<std::string> packages(const Sources& sources) const override {
    const Fields train(sources.train);
    std::vector<std::string> needed;
    if (sources.deepspeed) needed.emplace_back("deepspeed");
    if (train.flag("use_peft")) needed.emplace_back("peft");
    const Document arguments = loading_arguments(sources);
    const Fields loading(arguments);
    const std::string attention = loading.text("attn_implementation");
    if (sources.hardware.device.platform == Platform::cuda && attention == "flash_attention_2") {
      needed.emplace_back("flash-attn");
    }
    if (attention.starts_with("kernels-community/")) needed.emplace_back("kernels");
    if (train.flag("use_liger_kernel") || train.flag("use_liger") || train.flag("use_liger_loss")) {
      add_liger_packages(sources, needed);
    }
    if (train.text("optim").ends_with("bit") || loading.flag("load_in_4bit") || loading.flag("load_in_8bit")) {
      needed.emplace_back("bitsandbytes");
    }
    return needed;
  }

  std::vector<std::string> keys_to_add(const Sources& sources) const override {
    const Fields train(sources.train);
    std::vector<std::string> needed = unexpanded_keys(sources.train);
    if (!train.has("dataset_name") && !train.has("datasets")) needed.emplace_back("dataset_name");
    return needed;
  }

  std::vector<OutputFile> launch_files(const Sources& sources, const std::string& folder,
                                       const Host& host) const override {
    return files_of(sources, folder, host);
  }

 private:
  const TrainerReleases& releases() const override {
    static const TrainerReleases kReleases("trl", {"0.24", "0.26", "1.9", "1.21"});
    return kReleases;
  }

  bool launches_with_accelerate() const override { return true; }

  PictureLimits picture_limits(const Sources& /*sources*/) const override { return kPictureLimits; }

  UnseenData unseen_data(const Sources& sources) const override {
    const Fields train(sources.train);
    return {.has_pictures = takes_pictures(sources),
            .is_streamed = train.flag("dataset_streaming") || train.flag("streaming")};
  }

  void read_own_documents(const Request& request, const ConfigFolder& folder, Sources& sources) const override {
    Stack& stack = sources.stack;
    if (!stack.known.contains("trl")) {
      const auto older = last_release_for(sources, releases());
      const bool is_dated = older && parse_version(older->first) < Release(sources).version;
      if (is_dated) {
        const Stack::Origin origin = stack.origin;
        stack = read_stack(request.stack + ",trl=" + older->first, releases(), {}, *sources.model, folder.host);
        stack.origin = origin;
        stack.known.erase("trl");
        stack.has_released_trainer = false;
      }
      sources.warnings.push_back(
          {"trainer_version_assumed",
           fmt::format(
               "TRL is taken to be {}{}; its releases differ much in memory, so name yours with --stack trl=VERSION",
               stack.versions.at("trl"), is_dated ? ", the last release with " + older->second : "")});
    }
    if (Fields(sources.train).has("dtype")) return;
    if (const std::optional<Document> weights = describe_weights(*sources.model, folder.host)) {
      sources.others[kWeights] = *weights;
    }
  }

  Document find_accelerate(const std::string& name, const Host& host) const override {
    const std::optional<Document> stock = host.open(name) ? std::nullopt : stock_accelerate(name);
    return stock ? *stock : Document::read(host, name);
  }

  void set_recompute(Sources& sources, Recompute recompute) const override {
    sources.train.set("gradient_checkpointing", recompute != Recompute::off);
  }

  void set_attention(Sources& sources, Attention attention) const override {
    sources.train.set("attn_implementation", attention == Attention::flash  ? "flash_attention_2"
                                             : attention == Attention::sdpa ? "sdpa"
                                                                            : "eager");
  }

  void concede(Sources& sources, Concession concession) const override {
    switch (concession) {
      case Concession::eight_bit_optimizer: return sources.train.set("optim", "adamw_8bit");
      case Concession::four_bit_weights:
        sources.train.erase("load_in_8bit");
        if (const Fields train(sources.train); train.is_auto("dtype")) {
          sources.train.set("dtype", sources.model->dtype == DType::fp16 ? "float16" : "bfloat16");
        }
        return sources.train.set("load_in_4bit", true);
      case Concession::packing:
        if (sources.command == "sft" && !sources.model->vision) sources.train.set("packing", true);
        return;
      case Concession::lora: break;
    }
    sources.train.set("use_peft", true);
    if (sources.command == "reward") sources.train.set("lora_task_type", "SEQ_CLS");
    // PEFT's adapters on stacked experts take no dropout.
    if (sources.model->experts() != nullptr && !Fields(sources.train).has("lora_dropout")) {
      sources.train.set("lora_dropout", 0.0);
    }
    if (!Fields(sources.train).has("lora_target_modules")) sources.train.set("lora_target_modules", "all-linear");
  }
};

}  // namespace

const TransformersTrainer& trainer() {
  static const Trl kTrainer;
  return kTrainer;
}

}  // namespace memplan::trl
