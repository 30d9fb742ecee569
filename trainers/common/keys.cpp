#include "trainers/common/keys.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/fields.hpp"
#include "support/table.hpp"
#include "support/text.hpp"
#include "trainers/common/data.hpp"

namespace memplan {
namespace {

bool is_switched_on(const Fields& fields, const std::string& key) {
  if (!fields.is_section(key) || !fields.section(key).has("enabled")) return fields.is_active(key);
  return fields.section(key).is_active("enabled") && !fields.section(key).is_auto("enabled");
}

// A slip of a letter or two, or a last word that is cut short or written out, as in `cutoff_length`.
bool is_near_miss(const std::string& key, const std::string& known) {
  constexpr std::size_t kLettersPerSlip = 5;
  constexpr std::size_t kLongestEnding = 4;
  const std::string given = squeezed(key);
  const std::string meant = squeezed(known);
  const auto& [shorter, longer] =
      std::minmax(given, meant, [](const auto& a, const auto& b) { return a.size() < b.size(); });
  if (longer.size() > shorter.size() + kLongestEnding) return false;
  return (longer.starts_with(shorter) && shorter.size() > kLettersPerSlip) ||
         edit_distance(given, meant) <= std::min<std::size_t>(2, meant.size() / kLettersPerSlip);
}

bool is_refused(const Fields& fields, const std::string& key, const std::string& treatment) {
  if (treatment == "refused") return is_switched_on(fields, key);
  if (treatment == "refused_off") return !fields.flag(key, true);
  if (treatment == "refused_above_1") return fields.count(key, 1, {.least = -1}) > 1;
  return false;
}

}  // namespace

KeyTable::KeyTable(const std::vector<std::string>& sections, const std::string& own_folder) {
  static const Table kCommon = trainers_table("common/keys.tsv");
  const auto add = [&](const Table& table) {
    for (std::size_t row = 0; row < table.size(); ++row) {
      if (std::ranges::count(sections, table.cell(row, "section")) == 0) continue;
      for (const std::string& key : split(table.cell(row, "keys"), ' ')) {
        rules_[key] = {table.cell(row, "treatment"), table.cell(row, "detail")};
      }
    }
  };
  add(kCommon);
  if (own_folder.empty()) return;
  add(trainers_table(own_folder + "/keys.tsv"));
  if (std::ranges::count(sections, "train") > 0) add_arguments("common/arguments.tsv");
  add_arguments(own_folder + "/arguments.tsv");
}

void KeyTable::add_arguments(const std::string& file) {
  const std::vector<std::string> types = {"flag", "whole", "number", "text", "list", "any"};
  const Table table = trainers_table(file);
  for (std::size_t row = 0; row < table.size(); ++row) {
    const bool is_on = table.cell(row, "type") == "on";
    const std::string type = is_on ? "flag" : table.cell(row, "type");
    const Argument argument{
        table.cell(row, "library"),
        static_cast<Argument::Type>(std::ranges::find(types, split(type, '?').front()) - types.begin()),
        type.ends_with('?'),
        is_on,
        table.cell(row, "since"),
        table.cell(row, "until")};
    for (const std::string& key : split(table.cell(row, "keys"), ' ')) arguments_[key].push_back(argument);
  }
}

std::span<const Argument> KeyTable::arguments(const std::string& key) const {
  const auto found = arguments_.find(key);
  return found == arguments_.end() ? std::span<const Argument>() : found->second;
}

void KeyTable::check(const Fields& fields, Warnings& warnings) const {
  for (const std::string& key : fields.keys()) {
    if (const auto found = rules_.find(key); found != rules_.end()) {
      const Rule& rule = found->second;
      if (is_refused(fields, key, rule.treatment)) {
        fields.fail(key, rule.detail + " is not modelled");
      }
      continue;
    }
    const std::vector<std::string> known = keys();
    const std::string near = nearest(key, known);
    const auto missed = std::ranges::find_if(known, [&](const std::string& other) {
      return moves_memory(other) && is_near_miss(key, other) && (other == near || !is_near_miss(key, near));
    });
    if (missed != known.end()) {
      fields.fail(key, fmt::format("no such key; did you mean {}, which changes the memory?", *missed));
    }
    warnings.push_back({"unknown_key", fmt::format("{}: unknown key, left out of the simulation; the nearest is {}",
                                                   fields.describe(key), near)});
  }
}

bool KeyTable::treats_as(const std::string& key, std::string_view treatment) const {
  const auto found = rules_.find(key);
  return found != rules_.end() && found->second.treatment == treatment;
}

std::vector<std::string> KeyTable::keys() const {
  std::vector<std::string> known;
  known.reserve(rules_.size());
  for (const auto& [name, rule] : rules_) known.push_back(name);
  return known;
}

std::map<std::string, std::string> KeyTable::renamed() const {
  std::map<std::string, std::string> names;
  for (const auto& [name, rule] : rules_) {
    if (rule.treatment == "renamed") names[name] = rule.detail;
  }
  return names;
}

Document KeyTable::with_present_names(Document train) const {
  for (const std::string& key : Fields(train).keys()) {
    if (!treats_as(key, "renamed")) continue;
    const std::string& new_key = rules_.at(key).detail;
    const Fields fields(train);
    if (fields.has(new_key) && fields.text(new_key) != fields.text(key)) {
      fields.fail(key, fmt::format("is another name of {}, which is set to something else; keep one", new_key));
    }
    train.erase(new_key);
    train.rename(key, new_key);
  }
  return train;
}

const KeyTable& common_keys(const std::string& section) {
  static const std::map<std::string, KeyTable> kTables = [] {
    std::map<std::string, KeyTable> tables;
    for (const char* name :
         {"deepspeed", "zero", "offload", "precision", "accelerate", "accelerate_deepspeed", "fsdp"}) {
      tables.emplace(name, KeyTable({name}));
    }
    return tables;
  }();
  return kTables.at(section);
}

}  // namespace memplan
