#include "trainers/axolotl/config.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "trainers/common/data.hpp"
#include "trainers/common/families.hpp"
#include "trainers/common/start_hazards.hpp"

namespace memplan::axolotl {
namespace {

// Empty if the key takes effect.
std::string why_dropped(const Sources& sources, const std::string& key) {
  if (!stack_takes(sources.stack, train_keys(), key)) {
    return fmt::format("Axolotl {} passes over this key, which came in {}", sources.stack.versions.at("axolotl"),
                       train_keys().arguments(key).back().since);
  }
  const char* plugin = key.starts_with("liger_") ? kLigerPlugin : key.starts_with("cut_") ? kCutPlugin : nullptr;
  if (plugin == nullptr || has_plugin(Fields(sources.train), plugin)) return "";
  return fmt::format("Axolotl passes over this key unless plugins lists {}", plugin);
}

}  // namespace

const KeyTable& train_keys() {
  static const KeyTable kKeys({"axolotl"}, "axolotl");
  return kKeys;
}

const TrainerReleases& all_releases() {
  static const TrainerReleases kReleases("axolotl", {"0.13", "0.21"});
  return kReleases;
}

Version pinned_trl(const Sources& sources) {
  static const Table kTable = trainers_table("axolotl/releases.tsv");
  const TrainerRelease& release = all_releases().at(sources.stack.versions.at("axolotl"));
  return parse_version(kTable.cell(&release - all_releases().all.data(), "trl"));
}

bool has_habit(std::string_view habit, const ModelSpec& model) {
  static const Table kTable = trainers_table("axolotl/families.tsv");
  return lists_family(kTable, habit, model);
}

bool has_plugin(const Fields& train, std::string_view plugin) {
  return std::ranges::count(train.list("plugins"), plugin) > 0;
}

Sources as_parsed(Sources sources) {
  const Document given = sources.train;
  const Fields train(given);
  for (const std::string& key : train.keys()) {
    const std::string cause = train_keys().moves_memory(key) ? why_dropped(sources, key) : "";
    if (cause.empty() && train_keys().knows(key)) continue;
    sources.train.erase(key);
    if (!cause.empty() && train.is_active(key)) {
      sources.warnings.push_back({"key_ignored", train.describe(key) + ": " + cause});
    }
  }
  sources.old_names.clear();  // Axolotl takes each under both names.
  return sources;
}

}  // namespace memplan::axolotl
