#include "trainers/common/fsdp.hpp"

#include <algorithm>
#include <utility>

#include "support/text.hpp"
#include "trainers/common/keys.hpp"

namespace memplan {
namespace {

// In the order of the numbers that accelerate takes for them.
constexpr std::array kStrategies = {"full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2"};

Document without_prefixes(Document config) {
  constexpr std::string_view kPrefix = "fsdp_";
  for (const std::string& key : Fields(config).keys()) {
    if (key.starts_with(kPrefix)) config.rename(key, key.substr(kPrefix.size()));
  }
  return config;
}

// accelerate takes a name in either case, or its number from 1.
std::size_t option_of(const Fields& config, const std::string& key, const std::vector<std::string>& names,
                      std::size_t fallback) {
  if (!config.has(key)) return fallback;
  const std::string given = lowercase(config.text(key));
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (given == names[i] || given == std::to_string(i + 1)) return i;
  }
  config.fail(key, "not known; the nearest is " + nearest(given, names));
}

void set_strategy(const std::string& name, Count ranks, Count ranks_per_node, Fsdp& fsdp) {
  fsdp.group = name == "no_shard" ? 1 : name.starts_with("hybrid") ? ranks_per_node : ranks;
  fsdp.is_hybrid = name.starts_with("hybrid");
  fsdp.reshards_after_forward = name == "full_shard" || name == "hybrid_shard";
}

void read_wrapped_classes(const Fields& config, const ModelSpec& model, Fsdp& fsdp) {
  const char* key = "transformer_layer_cls_to_wrap";
  const std::vector<std::string> names = config.list(key);
  const auto is_layer = [&](const std::string& name) { return name.ends_with(model.names.layer_class); };
  const auto is_experts = [&](const std::string& name) { return name == model.names.experts_class; };
  const auto is_block = [&](const std::string& name) {
    return is_layer(name) || is_experts(name) || name.ends_with("VisionBlock") || name.ends_with("EncoderLayer");
  };
  if (names.empty()) return;
  fsdp.wraps_layers = std::ranges::any_of(names, is_layer);
  fsdp.wraps_experts = std::ranges::any_of(names, is_experts);
  if (!std::ranges::all_of(names, is_block) || !(fsdp.wraps_layers || (fsdp.wraps_experts && !model.vision))) {
    config.fail(key, "only the decoder's layers, their blocks of experts and the tower's blocks are modelled as units");
  }
}

void read_shared_keys(const Fields& config, bool efficient_by_default, Fsdp& fsdp, Warnings& warnings) {
  common_keys("fsdp").check(config, warnings);

  fsdp.version = static_cast<int>(config.count("version", 1, {1, 2}));
  const char* prefetch = config.has("backward_prefetch_policy") ? "backward_prefetch_policy" : "backward_prefetch";
  fsdp.backward_prefetch = static_cast<Fsdp::Prefetch>(
      (option_of(config, prefetch, {"backward_pre", "backward_post", "no_prefetch"}, 2) + 1) % 3);
  fsdp.prefetches_forward = config.flag("forward_prefetch");
  const bool checkpoints = config.flag("activation_checkpointing", fsdp.checkpoints != Fsdp::Checkpoints::none);
  fsdp.checkpoints = checkpoints ? Fsdp::Checkpoints::layers : Fsdp::Checkpoints::none;
  fsdp.keeps_original_parameters = config.flag("use_orig_params", true);
  fsdp.broadcasts_weights = config.flag("sync_module_states", true);
  fsdp.fills_from_rank0 = config.flag("cpu_ram_efficient_loading", efficient_by_default);
  if (fsdp.fills_from_rank0 && !fsdp.broadcasts_weights) {
    config.fail("sync_module_states", "cpu_ram_efficient_loading needs it; set it to true");
  }
}

Fsdp::Wrapping wrapping_of(const Fields& config, std::size_t fallback) {
  return static_cast<Fsdp::Wrapping>(
      (option_of(config, "auto_wrap_policy", {"transformer_based_wrap", "size_based_wrap", "no_wrap"}, fallback) + 1) %
      3);
}

bool saves_whole(const Fields& config, bool by_default) {
  return option_of(config, "state_dict_type", {"full_state_dict", "local_state_dict", "sharded_state_dict"},
                   by_default ? 0 : 2) == 0;
}

Fsdp read_launchers(const Fields& config, Count ranks, Count ranks_per_node, Warnings& warnings) {
  Fsdp fsdp{.group = ranks, .offloads = config.flag("offload_params"), .is_launched = true};
  read_shared_keys(config, true, fsdp, warnings);
  fsdp.wrapping = wrapping_of(config, 2);
  fsdp.fewest_wrapped = config.count("min_num_params", 100'000'000, {.least = 0});
  fsdp.saves_whole = saves_whole(config, fsdp.version == 1);
  if (fsdp.version == 2) {
    fsdp.reshards_after_forward = config.flag("reshard_after_forward", true);
  } else {  // its launcher always names a strategy, so `reshard_after_forward` is passed over
    set_strategy(kStrategies[option_of(config, "sharding_strategy", {kStrategies.begin(), kStrategies.end()}, 0)],
                 ranks, ranks_per_node, fsdp);
  }
  return fsdp;
}

// From transformers 5.10 on (training_args.py, _process_fsdp_args and _apply_legacy_fsdp_to_config).
void apply_fsdp2_defaults(const Fields& train, const Fields& config, const std::string& strategy, Fsdp& fsdp) {
  if (!config.has("version")) fsdp.version = 2;
  if (fsdp.version == 2 && (strategy == "no_shard" || strategy.starts_with("hybrid"))) {
    train.fail("fsdp", "from transformers 5.10 on, " + strategy + " needs version 1 in fsdp_config");
  }
  fsdp.offloads |= config.flag("cpu_offload");
  fsdp.wrapping = wrapping_of(config, 0);
  fsdp.fewest_wrapped = config.count("min_num_params", fsdp.fewest_wrapped, {.least = 0});
  fsdp.saves_whole = saves_whole(config, true);
}

void apply_trainers(const Sources& sources, const Fields& config, Fsdp& fsdp, Warnings& warnings) {
  const Fields train(sources.train);
  const Behaviour& behaviour = sources.stack.behaviour;
  const Fsdp launchers = fsdp;
  read_shared_keys(config, false, fsdp, warnings);
  if (!behaviour.trainer_reads_fsdp_version && std::exchange(fsdp.version, launchers.version) > launchers.version) {
    warnings.push_back({"fsdp_key_inactive",
                        "transformers 4 does not read the version in fsdp_config, so FSDP 1 runs; an accelerate config "
                        "can ask for FSDP 2"});
  }
  if (!fsdp.is_launched) fsdp.saves_whole = fsdp.version == 1;
  std::string strategy;
  for (const std::string& entry : train.list("fsdp")) {
    for (const std::string& word : split(lowercase(entry), ' ')) {
      if (std::find(kStrategies.begin(), kStrategies.end(), word) != kStrategies.end()) {
        strategy = word;
      } else if (word == "offload") {
        fsdp.offloads = true;
      } else if (word == "auto_wrap") {
        fsdp.fewest_wrapped = config.count("min_num_params", 0, {.least = 0});
        fsdp.wrapping = fsdp.fewest_wrapped > 0 ? Fsdp::Wrapping::by_size : Fsdp::Wrapping::by_layer;
      } else if (!word.empty() && word != "true" && word != "yes") {
        train.fail("fsdp", "write a strategy such as full_shard or shard_grad_op, and then offload or auto_wrap");
      }
    }
  }
  if (behaviour.trainer_defaults_to_fsdp2) apply_fsdp2_defaults(train, config, strategy, fsdp);
  if (fsdp.version == 2) {
    if (!behaviour.trainer_reads_fsdp_version) return;
    fsdp.group = sources.hardware.ranks;
    fsdp.is_hybrid = false;
    fsdp.reshards_after_forward = config.flag(
        "reshard_after_forward", behaviour.trainer_passes_strategy_as_resharding && strategy != "shard_grad_op");
    return;
  }
  if (strategy.empty()) return;
  Fsdp asked = fsdp;
  set_strategy(strategy, sources.hardware.ranks, sources.hardware.ranks_per_node(), asked);
  if (!behaviour.trainer_passes_strategy_as_resharding) {
    fsdp = asked;
  } else if (asked.group != fsdp.group || asked.reshards_after_forward != fsdp.reshards_after_forward) {
    warnings.push_back({"fsdp_key_inactive", "from transformers 5.4 on, FSDP 1 passes over " + strategy +
                                                 " in the fsdp key; name the strategy in an accelerate config"});
  }
}

// accelerate checkpoints the modules that its wrapping policy picks (utils/fsdp_utils.py, fsdp2_apply_ac).
void settle_checkpoints(const Sources& sources, Fsdp& fsdp) {
  if (fsdp.wrapping != Fsdp::Wrapping::by_layer || fsdp.wraps_experts) {
    throw InputError("FSDP's activation_checkpointing is modelled only where FSDP wraps the model's layers alone");
  }
  if (fsdp.version == 2 && !sources.stack.is_at_least("accelerate", {1, 15})) {
    fsdp.checkpoints = Fsdp::Checkpoints::parts_of_layers;
  }
}

}  // namespace

std::optional<Document> find_fsdp_config(const Fields& train, const ConfigFolder& folder) {
  const std::optional<Document> found =
      train.is_active("fsdp") ? folder.find_section(train, "fsdp_config") : std::nullopt;
  return found ? std::optional(without_prefixes(*found)) : std::nullopt;
}

bool reshards_by_trainer(const Fields& section, const Behaviour& behaviour) {
  const bool as_prefixed = section.flag("fsdp_reshard_after_forward", behaviour.trainer_passes_strategy_as_resharding);
  return !behaviour.trainer_reads_fsdp_version || section.flag("reshard_after_forward", as_prefixed);
}

bool reenters_outer_unit(const Job& job) {
  const Fsdp& fsdp = *job.fsdp();
  const bool has_checkpoints =
      job.checkpoints && (fsdp.keeps_original_parameters || job.recipe.checkpoints_frozen_layers ||
                          fsdp.wrapping == Fsdp::Wrapping::by_size);
  return fsdp.version == 1 && fsdp.wrapping != Fsdp::Wrapping::by_layer && job.tuning != Tuning::lora &&
         has_checkpoints && job.checkpointing != Checkpointing::non_reentrant;
}

std::optional<Fsdp> read_fsdp(const Sources& sources, Warnings& warnings) {
  const Fields train(sources.train);
  const std::optional<Document>& accelerate = sources.accelerate;
  const bool is_launched = accelerate && Fields(*accelerate).text("distributed_type") == "FSDP";
  if (!is_launched && !train.is_active("fsdp")) return std::nullopt;
  const Count ranks = sources.hardware.ranks;
  const Count ranks_per_node = sources.hardware.ranks_per_node();
  Fsdp fsdp{.group = ranks};
  if (is_launched) {
    const Fields top(*accelerate);
    const Document config =
        top.is_section("fsdp_config") ? without_prefixes(top.section_as_document("fsdp_config")) : Document();
    fsdp = read_launchers(Fields(config), ranks, ranks_per_node, warnings);
    read_wrapped_classes(Fields(config), *sources.model, fsdp);
  }
  if (train.is_active("fsdp")) {
    const Document config = sources.fsdp_config.value_or(Document());
    read_wrapped_classes(Fields(config), *sources.model, fsdp);
    apply_trainers(sources, Fields(config), fsdp, warnings);
  }
  fsdp.loads_on_host = fsdp.fills_from_rank0 && (is_launched || sources.stack.behaviour.trainer_announces_fsdp);
  if (fsdp.wrapping == Fsdp::Wrapping::by_size && fsdp.fewest_wrapped == 0) fsdp.wrapping = Fsdp::Wrapping::none;
  if (fsdp.checkpoints != Fsdp::Checkpoints::none) settle_checkpoints(sources, fsdp);
  return fsdp;
}

}  // namespace memplan
