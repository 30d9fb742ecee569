#include "trainers/axolotl/fsdp.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/text.hpp"
#include "trainers/axolotl/config.hpp"
#include "trainers/common/fsdp.hpp"

namespace memplan::axolotl {
namespace {

const std::string kPrefix = "fsdp_";
constexpr const char* kSection = "fsdp_config";

// With the prefix that the launcher's keys have.
Json given_section(const Fields& train) {
  Json section = Json::object();
  if (!train.has(kSection)) return section;
  const Document given = train.section_as_document(kSection);
  for (const auto& [key, value] : given.root().items()) {
    if (!value.is_null()) section[key.starts_with(kPrefix) ? key : kPrefix + key] = value;
  }
  return section;
}

// transformers' training_args.py reads the `fsdp` list, and its strategy wins over one in the section.
void add_listed_options(const Fields& train, Json& section) {
  section["fsdp_sharding_strategy"] = "full_shard";
  for (const std::string& entry : train.list("fsdp")) {
    for (const std::string& word : split(entry, ' ')) {
      if (word == "auto_wrap") {
        section.emplace("fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP");
      } else if (word == "offload") {
        section["fsdp_offload_params"] = true;
      } else {
        section["fsdp_sharding_strategy"] = word;
      }
    }
  }
}

// Axolotl needs `dp_replicate_size` copies of the model, each on `dp_shard_size` ranks.
void read_mesh(const Sources& sources, Fsdp& fsdp) {
  const Fields train(sources.train);
  const Count ranks = sources.hardware.ranks;
  const Count copies = train.count("dp_replicate_size", 1, {1, kMostRanks});
  const Count context = train.count("context_parallel_size", 1, {1, kMostRanks});
  const Count shards = train.count("dp_shard_size", std::max<Count>(ranks / (copies * context), 1), {1, kMostRanks});
  if (copies * shards * context != ranks) {
    train.fail(train.has("dp_shard_size") ? "dp_shard_size" : "dp_replicate_size",
               "dp_shard_size, dp_replicate_size and context_parallel_size have to multiply to the " +
                   std::to_string(ranks) + " devices");
  }
  fsdp.group = ranks / copies;
  fsdp.is_hybrid = copies > 1;
}

}  // namespace

int fsdp_version(const Sources& sources) {
  const Fields train(sources.train);
  if (!train.is_active("fsdp") && !train.is_active(kSection)) return 0;
  const Fields section = train.section(kSection);
  const Count usual = since(sources, {0, 20}) && !train.is_active("fsdp") ? 2 : 1;
  const Count in_section = section.count("fsdp_version", section.count("version", usual, {1, 2}), {1, 2});
  return static_cast<int>(train.count("fsdp_version", in_section, {1, 2}));
}

Sources with_fsdp_in_launcher(Sources sources) {
  const int version = fsdp_version(sources);
  if (version == 0) return sources;
  const Fields train(sources.train);
  Json section = given_section(train);
  section["fsdp_version"] = version;
  section.emplace("fsdp_cpu_ram_efficient_loading", false);
  if (version == 1) add_listed_options(train, section);
  sources.accelerate = Document({{"distributed_type", "FSDP"}, {kSection, section}}, sources.train.source());
  for (const char* key : {"fsdp", kSection, "fsdp_version"}) sources.train.erase(key);
  sources.fsdp_config.reset();
  return sources;
}

Sources with_fsdp_in_config(Sources sources) {
  const Json launchers = sources.accelerate.value().root().at(kSection);
  const int version = launchers.value("fsdp_version", 1);
  const bool is_modern = since(sources, {0, 12});
  Json section = Json::object();
  for (const auto& [key, value] : launchers.items()) {
    const bool is_of_first = key == "fsdp_sharding_strategy" || key == "fsdp_forward_prefetch";
    if ((is_modern && key == "fsdp_version") || (version == 2 && is_of_first)) continue;
    section[is_modern ? key.substr(kPrefix.size()) : key] = value;
  }
  if (version == 1 || !is_modern) {
    const std::string strategy = lowercase(launchers.value("fsdp_sharding_strategy", "full_shard"));
    sources.train.set("fsdp", section.contains(is_modern ? "auto_wrap_policy" : "fsdp_auto_wrap_policy")
                                  ? Json::array({strategy, "auto_wrap"})
                                  : Json::array({strategy}));
  }
  if (is_modern) sources.train.set("fsdp_version", version);
  sources.train.set(kSection, section);
  sources.accelerate.reset();
  return sources;
}

// utils/schemas/validation.py, check_fsdp_version.
bool has_removed_fsdp_keys(const Sources& sources) {
  const Fields train(sources.train);
  const Json section = given_section(train);
  return since(sources, {0, 20}) &&
         (fsdp_version(sources) == 1 || train.is_active("fsdp") || section.contains("fsdp_sharding_strategy") ||
          section.contains("fsdp_forward_prefetch"));
}

// monkeypatch/accelerate/fsdp2.py, fsdp2_prepare_model.
void apply_own_fsdp(const Sources& sources, Scenario& scenario) {
  Fsdp& fsdp = std::get<Fsdp>(scenario.job.parallelism);
  // The Trainer is not told of the checkpoints that offloading brings, and so does not stop at a second kind.
  if (scenario.job.activation_offload) fsdp.checkpoints = Fsdp::Checkpoints::none;
  if (fsdp.version == 1) return;
  read_mesh(sources, fsdp);
  if (!since(sources, {0, 10})) return;
  Behaviour& behaviour = scenario.stack.behaviour;
  // From 0.12 on, utils/trainer.py, setup_fsdp_envs, passes on only `true`, which is accelerate's default too.
  if (since(sources, {0, 12})) {
    fsdp.reshards_after_forward = reshards_by_trainer(Fields(sources.train).section(kSection), behaviour);
  }
  behaviour.fsdp2_widens = Fsdp2Widens::nothing;
  behaviour.fsdp2_wraps_ends = behaviour.fsdp2_widens_on_first_rank = false;
  // It checkpoints each layer, around whatever accelerate has checkpointed by then.
  if (fsdp.checkpoints == Fsdp::Checkpoints::parts_of_layers) fsdp.checkpoints = Fsdp::Checkpoints::layers_and_parts;
  fsdp.wraps_adapters = !since(sources, {0, 21});
}

}  // namespace memplan::axolotl
