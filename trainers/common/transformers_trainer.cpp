#include "trainers/common/transformers_trainer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/text.hpp"
#include "trainers/common/accelerate.hpp"
#include "trainers/common/argument_types.hpp"
#include "trainers/common/back_end_edits.hpp"
#include "trainers/common/back_end_hazards.hpp"
#include "trainers/common/deepspeed.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/find_model.hpp"
#include "trainers/common/fsdp.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/lengths.hpp"
#include "trainers/common/local_devices.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

constexpr std::string_view kZeroPrefix = "zero_optimization.";
constexpr const char* kAllocator = "PYTORCH_ALLOC_CONF";

std::vector<std::string> files_of(const Request& request, const Sources& sources) {
  std::vector<std::string> files = {request.config, request.device, request.lengths, sources.model->source};
  for (const std::optional<Document>& document : {sources.deepspeed, sources.accelerate, sources.fsdp_config}) {
    if (document) files.push_back(document->source());
  }
  for (const auto& [name, document] : sources.others) files.push_back(document.source());
  files.insert(files.end(), request.launch.shell_scripts.begin(), request.launch.shell_scripts.end());
  if (sources.reference) files.push_back(sources.reference->source);
  return files;
}

}  // namespace

Sources TransformersTrainer::read(const Request& request, const Document& config, const Document& overrides,
                                  const Host& host) const {
  Sources sources{.trainer = this,
                  .command = request.command,
                  .train = keys().with_present_names(config),
                  .environment = read_environment(request.environment),
                  .launch = request.launch,
                  .media = request.media,
                  .tokens = request.tokens};
  sources.train.merge(keys().with_present_names(overrides));
  sources.old_names = old_names_in(config, overrides);
  Warnings& warnings = sources.warnings;
  keys().check(Fields(sources.train), warnings);
  check_types(sources.train, keys());

  Launch& launch = sources.launch;
  const bool reads_default = launch.launcher == Launcher::accelerate ||
                             (launch.is_pasted && launch.launcher == Launcher::trainers && launches_with_accelerate());
  const std::string accelerate = request.accelerate.empty() && reads_default
                                     ? default_accelerate_config(host, sources.environment)
                                     : request.accelerate;
  if (!accelerate.empty()) sources.accelerate = find_accelerate(accelerate, host);
  const Document accelerate_file = sources.accelerate.value_or(Document());
  if (!request.accelerate_flags.empty()) sources.accelerate = with_flags(sources.accelerate, request.accelerate_flags);
  if (sources.accelerate) {
    launch.launcher = Launcher::accelerate;
    check_accelerate(*sources.accelerate, warnings);
    apply_mixed_precision(*sources.accelerate, sources.train);
  }
  sources.hardware = read_hardware(request, sources.accelerate, host);
  if (request.is_local) warn_of_local_devices(sources.hardware, warnings);

  const Fields train(sources.train);
  const bool is_in_script = request.config.empty() && !launch.shell_scripts.empty();
  const ConfigFolder folder(host, is_in_script ? launch.shell_scripts.front() : request.config, launch.folder);
  sources.model = std::make_shared<ModelSpec>(
      find_model(train, key_of(Setting::model), folder, sources.environment, request.assumed_family, warnings));
  sources.stack =
      read_stack(request.stack, releases(), oldest_release_for(sources.train, keys(), package()), *sources.model, host);
  refuse_overruled_flags(accelerate_file, request.accelerate_flags, sources.stack);
  read_own_documents(request, folder, sources);
  const DeepSpeedFinder find = [&](const Fields& fields, const char* key, const ConfigFolder& beside) {
    return find_deepspeed(fields, key, beside, sources);
  };
  sources.deepspeed = find(train, "deepspeed", folder);
  if (!sources.deepspeed && sources.accelerate) {
    sources.deepspeed = deepspeed_of(*sources.accelerate, sources.stack, folder, find);
  }
  sources.fsdp_config = find_fsdp_config(train, folder);

  warn_of_versions(sources.stack, releases(), warnings);
  if (request.margin_gib) sources.margin = from_gib(*request.margin_gib);
  sources.data =
      read_lengths(request, PictureSizer(picture_limits(sources), *sources.model), unseen_data(sources), host);
  sources.files = files_of(request, sources);
  return sources;
}

std::vector<std::string> TransformersTrainer::old_names_in(const Document& config, const Document& overrides) const {
  std::vector<std::string> found;
  for (const auto& [old_name, name] : keys().renamed()) {
    if (Fields(config).mentions(old_name) || Fields(overrides).mentions(old_name)) found.push_back(old_name);
  }
  return found;
}

std::optional<Document> TransformersTrainer::find_deepspeed(const Fields& fields, const char* key,
                                                            const ConfigFolder& folder, Sources& /*sources*/) const {
  return fields.text(key).empty() ? std::nullopt : folder.find_section(fields, key);
}

std::vector<Versions> TransformersTrainer::other_versions(const Sources& sources) const {
  std::vector<Versions> found;
  const auto add = [&](const char* library) {
    std::ranges::copy(alternatives_to(library, sources.stack, releases(), *sources.model), std::back_inserter(found));
  };
  const Job job = resolve(sources).job;
  if (job.megatron()) return found;
  if (job.deepspeed()) add("deepspeed");
  if (job.fsdp()) add("accelerate");
  if (job.uses_liger) add("liger-kernel");
  add("transformers");
  if (std::ranges::count(packages(sources), "flash-attn") > 0 && !sources.stack.known.contains("flash-attn")) {
    found.push_back({{"flash-attn", kNotInstalled}});
  }
  return found;
}

Count TransformersTrainer::fewest_ranks(const Sources& sources) const {
  if (!sources.deepspeed) return 1;
  return std::max<Count>(Fields(*sources.deepspeed).section("tensor_parallel").count("autotp_size", 1, {0, kMostRanks}),
                         1);
}

// New keys are added at the end of the config, so this is also the order in which the user reads them.
Sources TransformersTrainer::apply(Sources sources, const Settings& settings) const {
  if (!settings.versions.empty()) {
    sources.stack = pinned(sources.stack, settings.versions, *sources.model);
    warn_of_versions(sources.stack, releases(), sources.warnings);
  }
  if (!settings.mended_hazard.empty()) {
    mend_start_hazard(settings.mended_hazard, keys(), switches(), sources);
    mend_back_end_hazard(settings.mended_hazard, sources);
  }
  if (settings.devices) {
    sources.hardware.ranks = settings.devices->ranks;
    sources.hardware.nodes = settings.devices->nodes;
    let_trainer_size_batches(sources);
  }
  if (settings.sharding) set_sharding(sources, *settings.sharding);
  for (const auto& [size, elements] : settings.zero_sizes) set_zero_size(sources, size, elements);
  if (settings.recompute) set_recompute(sources, *settings.recompute);
  if (settings.reenters) set_reentry(sources, *settings.reenters);
  if (settings.batch) set_batch(sources, *settings.batch);
  if (settings.eval_batch) sources.train.set(key_of(Setting::eval_batch), *settings.eval_batch);
  if (settings.attention) set_attention(sources, *settings.attention);
  if (settings.attention == Attention::flash) sources.stack.missing.erase("flash-attn");
  if (settings.adds_liger) sources.train.set(key_of(Setting::liger), true);
  if (settings.concession) concede(sources, *settings.concession);
  if (settings.concession == Concession::packing) sources.data.reset();  // Every row is then full.
  if (settings.drops_quantization) sources.train.erase(key_of(Setting::quantization));
  if (settings.cutoff) {
    sources.train.set(key_of(Setting::cutoff), *settings.cutoff);
    sources.tokens.reset();
  }
  return sources;
}

Sources TransformersTrainer::made_starter(Sources /*sources*/, TuningMethod /*method*/, const Host& /*host*/) const {
  throw InputError(fmt::format("explore has no starter config for {}; write one, and use `memplan plan`", name()));
}

void TransformersTrainer::set_reentry(Sources& sources, bool reenters) const {
  sources.train.set("gradient_checkpointing_kwargs", {{"use_reentrant", reenters}});
}

void TransformersTrainer::set_batch(Sources& sources, const Settings::Batch& batch) const {
  sources.train.set(key_of(Setting::micro_batch), batch.micro_batch);
  sources.train.set(key_of(Setting::accumulation), batch.accumulation);
}

std::vector<Change> TransformersTrainer::changes_between(const Sources& before, const Sources& after) const {
  return changes_in_documents(before, after, keys());
}

std::string TransformersTrainer::key_of(Setting setting) const {
  switch (setting) {
    case Setting::model: return "model_name_or_path";
    case Setting::optimizer: return "optim";
    case Setting::packing: return "packing";
    case Setting::micro_batch: return "per_device_train_batch_size";
    case Setting::accumulation: return "gradient_accumulation_steps";
    case Setting::eval_batch: return "per_device_eval_batch_size";
    case Setting::dropped_last_batch: return "dataloader_drop_last";
    case Setting::epochs: return "num_train_epochs";
    case Setting::steps: return "max_steps";
    case Setting::loader_workers: return "dataloader_num_workers";
    case Setting::eval_accumulation: return "eval_accumulation_steps";
    case Setting::collective_timeout: return "ddp_timeout";
    case Setting::liger: return "use_liger_kernel";
    case Setting::checkpointing: return "gradient_checkpointing";
    case Setting::reentrant_checkpoints: return "gradient_checkpointing_kwargs";
    case Setting::allocator: return kAllocator;
    case Setting::deepspeed: return "deepspeed";
    case Setting::fsdp: return "fsdp";
    default: return back_end_key_of(setting);
  }
}

std::string TransformersTrainer::canonical(std::string key) const {
  if (key.starts_with("fsdp_config.")) key.erase(0, key.find('.') + 1);
  if (key.starts_with("fsdp_") && key != "fsdp_config") key.erase(0, key.find('_') + 1);
  if (key.starts_with(kZeroPrefix)) key.erase(0, kZeroPrefix.size());
  if (key.starts_with("stage3_")) key.erase(0, key.find('_') + 1);
  key = key.substr(0, key.find('.'));
  if (key == "zero_optimization") return "deepspeed";
  if (key == "gradient_accumulation_steps") return "per_device_train_batch_size";

  return key.starts_with("PYTORCH_") && key.ends_with("_ALLOC_CONF") ? kAllocator : key;
}

bool TransformersTrainer::covers(const std::string& kept, const std::string& changed) const {
  return (canonical(kept) == "deepspeed" && changed.starts_with(kZeroPrefix)) || canonical(kept) == canonical(changed);
}

void TransformersTrainer::check_kept(const std::string& kept, const Sources& sources) const {
  std::vector<std::string> known = Fields(sources.train).keys();
  known.insert(known.end(), {kAllocator, "stack"});
  for (const KeyTable* table : {&keys(), &common_keys("zero"), &common_keys("fsdp")}) {
    for (const std::string& key : table->keys()) known.push_back(canonical(key));
  }
  if (std::ranges::count(known, canonical(kept)) > 0) return;
  throw InputError(fmt::format("--keep {}: no such setting; the nearest is {}", kept, nearest(canonical(kept), known)));
}

}  // namespace memplan
