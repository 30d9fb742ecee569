#include "trainers/swift/keys.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "support/fields.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

constexpr const char* kFolder = "swift";

}  // namespace

const TrainerReleases& all_releases() {
  static const TrainerReleases kReleases(kPackage, {"3.12", "4.6"}, kFolder);
  return kReleases;
}

const KeyTable& train_keys() {
  static const KeyTable kKeys({"train", "rlhf"}, kFolder);
  return kKeys;
}

std::string command_of(const Document& train, const std::string& given) {
  static const KeyTable kOfRlhf({"rlhf"}, kFolder);
  const Fields fields(train);
  for (const std::string& key : fields.keys()) {
    if (!kOfRlhf.knows(key)) continue;
    if (given.empty() || given == "rlhf") return "rlhf";
    fields.fail(key, fmt::format("`swift {}` does not take it; is this a config for `swift rlhf`?", given));
  }
  return given.empty() ? "sft" : given;
}

// cli/main.py, parse_yaml_args, and arguments/base_args/base_args.py, _init_model_kwargs.
void add_own_variables(const Document& train, Environment& environment) {
  const Fields fields(train);
  const Fields variables = fields.section("ENV");
  for (const std::string& name : variables.keys()) environment.emplace(name, variables.text(name));

  constexpr const char* kKey = "model_kwargs";
  if (!fields.has(kKey)) return;
  const Document section = fields.is_section(kKey) ? fields.section_as_document(kKey)
                                                   : Document::parse_json(fields.text(kKey), fields.describe(kKey));
  for (const std::string& key : Fields(section).keys()) {
    std::string name = key;
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
    environment[name] = Fields(section).text(key);
  }
}

}  // namespace memplan::swift
