#include "trainers/swift/megatron/trainer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

#include "trainers/common/megatron.hpp"
#include "trainers/swift/base_trainer.hpp"
#include "trainers/swift/megatron/defaults.hpp"
#include "trainers/swift/megatron/edits.hpp"
#include "trainers/swift/megatron/job.hpp"
#include "trainers/swift/megatron/keys.hpp"
#include "trainers/swift/megatron/launch.hpp"
#include "trainers/swift/megatron/layout.hpp"
#include "trainers/swift/megatron/scenario.hpp"

namespace memplan::swift::megatron {
namespace {

// arguments/sft_args.py, _init_ckpt_dir, takes the model from a checkpoint's args.json. Without that file, the folder's
// name may tell, since `megatron export` only adds a suffix.
std::string model_of_checkpoint(const Fields& train, const ConfigFolder& folder) {
  std::string path = train.text("mcore_model", train.text("mcore_adapter"));
  if (const std::optional<Document> saved = path.empty() ? std::nullopt : folder.find(path + "/args.json")) {
    return Fields(*saved).text("model");
  }
  return path.substr(0, path.rfind("-mcore"));
}

// arguments/base_args/model_args.py, _init_new_special_tokens: an entry is a token, or a text file of them.
Count count_new_tokens(const Fields& train, const ConfigFolder& folder) {
  Count count = 0;
  for (const std::string& entry : train.list(kNewTokens)) {
    if (!entry.ends_with(".txt")) {
      ++count;
      continue;
    }
    const std::string path = folder.locate(entry);
    if (path.empty()) {
      train.fail(kNewTokens, entry + " is not here, and its tokens enlarge the embeddings; copy it here");
    }
    count += std::distance(std::istream_iterator<std::string>(*open_file(folder.host, path)), {});
  }
  return count;
}

// Of those that have all of these keys; empty if there is none.
std::string newest_release_for(const std::vector<std::string>& written) {
  std::string newest;
  for (const TrainerRelease& release : all_releases().all) {
    const auto is_taken = [&](const std::string& key) {
      const auto is_in = [&](const Argument& argument) { return argument.is_in(parse_version(release.version)); };
      return train_keys().arguments(key).empty() || std::ranges::any_of(train_keys().arguments(key), is_in);
    };
    if (std::ranges::all_of(written, is_taken)) newest = release.version;
  }
  return newest;
}

class MegatronSwift final : public BaseTrainer {
 public:
  std::string name() const override { return "ms-swift's megatron"; }
  const KeyTable& keys() const override { return train_keys(); }
  std::optional<Program> find_program(std::span<const std::string> words) const override { return find_cli(words); }
  Scenario resolve(const Sources& sources) const override { return read_scenario(sources); }
  bool uses_megatron(const Sources& /*sources*/) const override { return true; }
  Count fewest_ranks(const Sources& /*sources*/) const override { return 1; }
  std::vector<Versions> other_versions(const Sources& /*sources*/) const override { return {}; }

  // The defaults changed with the names in release 4, so a job in the old names is read with the old defaults.
  Sources read(const Request& request, const Document& config, const Document& overrides,
               const Host& host) const override {
    Sources sources = read_with_model(request, config, overrides, host);
    if (sources.stack.origin != Stack::Origin::fresh_install) return sources;
    std::vector<std::string> written = Fields(config).keys();
    std::ranges::copy(Fields(overrides).keys(), std::back_inserter(written));
    const std::string release = newest_release_for(written);
    if (release.empty() || release == sources.stack.versions.at(kPackage)) return sources;
    Request older = request;
    older.stack = fmt::format("{}{}{}={}", request.stack, request.stack.empty() ? "" : ",", kPackage, release);
    sources = read_with_model(older, config, overrides, host);
    sources.warnings.push_back(
        {"trainer_version_assumed",
         fmt::format("ms-swift is taken to be {}, the last release that has these keys; --stack {}=VERSION names yours",
                     release, kPackage)});
    return sources;
  }

  Sources apply(Sources sources, const Settings& settings) const override {
    if (settings.cutoff) {  // Each would be a second cutoff.
      for (const char* key : {"packing_length", "seq_length"}) sources.train.erase(key);
    }
    Settings common = settings;
    common.batch.reset();
    common.eval_batch.reset();
    sources = TransformersTrainer::apply(std::move(sources), common);
    set_parallelism(sources, settings);
    if (settings.batch) set_batches(sources, *settings.batch);
    return sources;
  }

  // This default says whose config it is, when it is read on its own.
  Sources made_launchable(Sources sources, const Job& /*job*/) const override {
    if (!Fields(sources.train).has("global_batch_size")) sources.train.set("global_batch_size", kDefaultGlobalBatch);
    return sources;
  }

  std::string key_of(Setting setting) const override {
    switch (setting) {
      case Setting::model: return "model";
      case Setting::tuning: return "tuner_type";
      case Setting::optimizer: return "optimizer";
      case Setting::lora_targets: return "target_modules";
      case Setting::whole_modules: return "modules_to_save";
      case Setting::frozen_language_model: return "freeze_llm";
      case Setting::trained_layers: return "target_modules";
      case Setting::cutoff: return "max_length";
      case Setting::micro_batch: return "micro_batch_size";
      case Setting::accumulation: return "global_batch_size";
      case Setting::steps: return "train_iters";
      case Setting::image_size: return "max_pixels";
      case Setting::preprocessing_workers: return "dataset_num_proc";
      case Setting::attention: return "attention_backend";
      case Setting::checkpointing: return "recompute_granularity";
      case Setting::optimizer_offload: return "optimizer_cpu_offload";
      case Setting::megatron: return "megatron";
      case Setting::packing:
      case Setting::epochs:
      case Setting::loader_workers:
      case Setting::collective_timeout:
      case Setting::allocator: return TransformersTrainer::key_of(setting);
      default: return megatron_key_of(setting);
    }
  }

  std::vector<std::string> packages(const Sources& sources) const override {
    std::vector<std::string> needed = {"megatron-core"};
    if (Release(sources.stack).since({4, 1})) needed.emplace_back("mcore-bridge");
    if (sources.hardware.device.platform == Platform::cuda) {
      needed.insert(needed.end(), {"transformer-engine", "flash-attn"});
    }
    if (sources.model->delta_rule()) needed.emplace_back("flash-linear-attention");
    if (sources.model->vision) needed.emplace_back("qwen-vl-utils");
    return needed;
  }

  std::vector<std::string> keys_to_add(const Sources& sources) const override {
    const Fields train(sources.train);
    std::vector<std::string> needed = BaseTrainer::keys_to_add(sources);
    if (!train.has("train_iters") && !train.has("num_train_epochs")) needed.emplace_back("num_train_epochs");
    return needed;
  }

  std::vector<OutputFile> launch_files(const Sources& sources, const std::string& folder,
                                       const Host& host) const override {
    return files_of(sources, folder, host);
  }

 private:
  Sources read_with_model(const Request& request, const Document& config, Document overrides, const Host& host) const {
    Document both = keys().with_present_names(config);
    both.update(keys().with_present_names(overrides));
    const bool names_model = Fields(both).has("model");
    if (!names_model) {
      overrides.set("model", model_of_checkpoint(Fields(both), {host, request.config, request.launch.folder}));
    }
    Sources sources = BaseTrainer::read(request, config, overrides, host);
    if (!names_model) sources.train.erase("model");
    return sources;
  }

  std::string command_for(const Document& /*train*/, const std::string& given) const override {
    return given.empty() ? std::string(kProgram) + "sft" : given;
  }

  void read_own_documents(const Request& /*request*/, const ConfigFolder& folder, Sources& sources) const override {
    if (const Count count = count_new_tokens(Fields(sources.train), folder); count > 0) {
      sources.others[kNewTokens].set("count", count);
    }
  }

  void set_recompute(Sources& sources, Recompute recompute) const override {
    set_recomputation(sources, recompute != Recompute::off);
  }

  void set_attention(Sources& /*sources*/, Attention /*attention*/) const override {}  // It is always fused.

  void concede(Sources& sources, Concession concession) const override {
    if (concession == Concession::lora) sources.train.set("tuner_type", "lora");
    if (concession == Concession::packing) sources.train.set("packing", true);
  }
};

}  // namespace

const TransformersTrainer& trainer() {
  static const MegatronSwift kTrainer;
  return kTrainer;
}

bool is_meant(const std::string& command, const Document& train, const TransformersTrainer& other) {
  if (!command.empty()) return command.starts_with(kProgram);
  const auto known_to = [&](const KeyTable& keys) {
    return std::ranges::count_if(Fields(train).keys(), [&](const std::string& key) { return keys.knows(key); });
  };
  const Fields fields(train);
  const bool names_model = fields.has("model") || fields.has("mcore_model") || fields.has("load");
  return names_model && known_to(train_keys()) > known_to(other.keys());
}

}  // namespace memplan::swift::megatron
