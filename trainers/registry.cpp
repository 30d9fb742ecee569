#include "trainers/registry.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/axolotl/trainer.hpp"
#include "trainers/common/argument_types.hpp"
#include "trainers/common/data.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/foreign.hpp"
#include "trainers/common/written_files.hpp"
#include "trainers/llamafactory/trainer.hpp"
#include "trainers/swift/megatron/trainer.hpp"
#include "trainers/swift/trainer.hpp"
#include "trainers/transformers/trainer.hpp"
#include "trainers/trl/trainer.hpp"

namespace memplan {

namespace {

// A script of one's own comes last. It may take any key, so none is a sign of it.
std::span<const TransformersTrainer* const> packaged_trainers() {
  return std::span(trainers()).first(trainers().size() - 1);
}

// A key that no trainer knows says nothing, and neither does one that several know.
Count own_keys(const TransformersTrainer& trainer, const Document& train) {
  return std::ranges::count_if(Fields(train).keys(), [&](const std::string& key) {
    const auto knows = [&](const TransformersTrainer* other) { return other->keys().knows(key); };
    return knows(&trainer) && std::ranges::count_if(packaged_trainers(), knows) <= 1;
  });
}

// The name of another trainer to which the key matters; empty if there is none.
std::string other_owner(const std::string& key) {
  for (const TransformersTrainer* other : packaged_trainers()) {
    if (other->keys().moves_memory(key)) return other->name();
  }
  static const Table kForeign = trainers_table("foreign_keys.tsv");
  for (std::size_t row = 0; row < kForeign.size(); ++row) {
    if (std::ranges::count(split(kForeign.cell(row, "keys"), ' '), key) > 0) return kForeign.cell(row, "owner");
  }
  return "";
}

void refuse_foreign_keys(const TransformersTrainer& trainer, const Fields& train) {
  refuse_foreign_config(train, trainer.keys());
  for (const std::string& key : train.keys()) {
    const std::string owner = trainer.keys().knows(key) ? "" : other_owner(key);
    if (owner.empty()) continue;
    train.fail(key,
               fmt::format("this key is for {}, and {} has none of that name; these may be another trainer's settings",
                           owner, trainer.name()));
  }
}

// Settings that any trainer could take are the default trainer's, unless they would mean more to another.
void refuse_unless_plain(const TransformersTrainer& trainer, const Fields& train, const Launch& launch) {
  const std::string ask = fmt::format("so these may be another trainer's settings; --trainer {} says whose they are",
                                      fmt::join(trainer_ids(), " or "));
  if (!launch.script.empty()) {
    throw InputError(fmt::format("{}: no setting shows whose script this is, {}", launch.script, ask));
  }
  for (const std::string& key : train.keys()) {
    if (!trainer.keys().knows(key)) {
      train.fail(key, fmt::format("{} has no such key (the nearest is {}) and no other shows the trainer, {}",
                                  trainer.name(), nearest(key, trainer.keys().keys()), ask));
    }
    if (!trainer.keys().moves_memory(key) && !other_owner(key).empty()) {
      train.fail(key, fmt::format("this changes the memory under {} and not under {}, and no key shows the trainer, {}",
                                  other_owner(key), trainer.name(), ask));
    }
  }
}

// OmegaConf.from_cli reads each value as YAML, and a dotted key reaches into a section.
Document read_overrides(const Request& request, const KeyTable& keys) {
  Document overrides;
  for (const std::vector<std::string>* texts : {&request.pasted_overrides, &request.overrides}) {
    for (const std::string& text : *texts) {
      const auto [key, written] = split_assignment(text, "one config file, and then key=value");
      const Json value = Document::parse_yaml_value(written, "the command line's " + key);
      // memplan's own arguments need no second pair of quotes around a word such as `no`.
      const bool is_word = texts == &request.overrides && value.is_boolean() && !keys.arguments(key).empty() &&
                           keys.arguments(key).back().type == Argument::Type::text;
      overrides.merge(key, is_word ? Json(written) : value);
    }
  }
  return overrides;
}

const TransformersTrainer& listed_trainer(const std::string& id, const Document& train) {
  if (id.empty()) {
    return **std::ranges::max_element(packaged_trainers(), {},
                                      [&](const auto* trainer) { return own_keys(*trainer, train); });
  }
  const auto found = std::ranges::find(trainers(), id, &Trainer::id);
  if (found != trainers().end()) return **found;
  throw InputError(fmt::format("--trainer {}: not modelled; use one of {}", id, fmt::join(trainer_ids(), ", ")));
}

}  // namespace

const std::vector<const TransformersTrainer*>& trainers() {
  static const std::vector<const TransformersTrainer*> kTrainers = {
      &llamafactory::trainer(), &trl::trainer(), &swift::trainer(), &axolotl::trainer(), &own_script::trainer()};
  return kTrainers;
}

std::vector<std::string> trainer_ids() {
  std::vector<std::string> ids;
  for (const TransformersTrainer* trainer : trainers()) ids.push_back(trainer->id());
  return ids;
}

const TransformersTrainer& likeliest_trainer(const std::string& id, const Document& train, const std::string& command) {
  const TransformersTrainer& listed = listed_trainer(id, train);
  const TransformersTrainer& second = swift::megatron::trainer();  // a second program of one of them
  return (id.empty() || id == second.id()) && swift::megatron::is_meant(command, train, listed) ? second : listed;
}

Document read_settings(const Request& request, const Host& host) {
  Document settings = request.config.empty() ? Document() : Document::read(host, request.config);
  settings.merge(read_overrides(request, trainers().front()->keys()));
  return settings;
}

Sources read_sources(const Request& request, const Host& machine) {
  const WithWrittenFiles host(machine, request.launch.written);
  const Document config = request.config.empty() ? Document() : Document::read(host, request.config);
  check_syntax(config);
  Document both = config;
  both.merge(read_overrides(request, trainers().front()->keys()));
  const TransformersTrainer& trainer = likeliest_trainer(request.trainer, both, request.command);
  if (&trainer != &own_script::trainer()) refuse_foreign_keys(trainer, Fields(both));
  if (request.trainer.empty() && own_keys(trainer, both) == 0) {
    refuse_unless_plain(trainer, Fields(both), request.launch);
  }
  const Document overrides = read_overrides(request, trainer.keys());
  check_syntax(overrides);
  return trainer.read(request, config, overrides, host);
}

}  // namespace memplan
