#include "trainers/common/start_hazards.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "model_specs/job/trainer.hpp"
#include "support/fields.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/version_hazards.hpp"

namespace memplan {
namespace {

constexpr const char* kKey = "key_not_in_version";
constexpr const char* kPackage = "package_missing";

// A present name stands for its old one too, and a plan writes whichever the stack takes.
std::vector<std::string> rejected_keys(const Sources& sources, const KeyTable& keys) {
  std::vector<std::string> written = Fields(sources.train).keys();
  written.insert(written.end(), sources.old_names.begin(), sources.old_names.end());
  std::erase_if(written, [&](const std::string& key) {
    return stack_takes(sources.stack, keys, key) || std::ranges::any_of(keys.renamed(), [&](const auto& names) {
             return names.second == key && stack_takes(sources.stack, keys, names.first);
           });
  });
  return written;
}

// A fork or a later release may have them, unless the trainer is known to be a release. Megatron's are not all listed.
std::vector<std::string> unknown_keys(const Sources& sources, const KeyTable& keys) {
  if (!sources.stack.has_released_trainer) return {};
  std::vector<std::string> written = Fields(sources.train).keys();
  std::erase_if(written, [&](const std::string& key) {
    return keys.knows(key) && !(keys.treats_as(key, "megatron") && keys.arguments(key).empty());
  });
  return written.empty() || sources.trainer->uses_megatron(sources) ? std::vector<std::string>() : written;
}

}  // namespace

bool stack_takes(const Stack& stack, const KeyTable& keys, const std::string& key) {
  const std::span<const Argument> arguments = keys.arguments(key);
  return arguments.empty() || std::ranges::any_of(arguments, [&](const Argument& argument) {
           return (argument.since.empty() && argument.until.empty()) ||
                  argument.is_in(parse_version(stack.versions.at(argument.library)));
         });
}

Version oldest_release_for(const Document& train, const KeyTable& keys, const std::string& library) {
  Version oldest{};
  for (const std::string& key : Fields(train).keys()) {
    const std::span<const Argument> arguments = keys.arguments(key);
    if (arguments.size() == 1 && arguments.front().library == library) {
      oldest = std::max(oldest, parse_version(arguments.front().since));
    }
  }
  return oldest;
}

bool reads_router_weight_directly(const Scenario& scenario) {
  const ExpertsSpec* experts = scenario.model.experts();
  return experts != nullptr && experts->router == ExpertsSpec::Router::fp32_linear &&
         scenario.stack.behaviour.experts != ExpertsAre::looped_over_modules &&
         !scenario.stack.behaviour.routers_are_never_linear;
}

void add_start_hazards(const Sources& sources, const KeyTable& keys, Scenario& scenario) {
  const Stack& stack = sources.stack;
  if (!scenario.job.is<Chat>() && !is_enabled(sources.environment, "ALLOW_EXTRA_ARGS")) {
    for (const std::string& key : unknown_keys(sources, keys)) {
      scenario.hazards.push_back(
          {kKey, fmt::format("{} {} has no key {}, so it stops as it reads the config", sources.trainer->name(),
                             stack.versions.at(sources.trainer->package()), key)});
    }
    for (const std::string& key : rejected_keys(sources, keys)) {
      const Argument& argument = keys.arguments(key).back();
      // An old name suggests old versions, unless the user's own are known.
      const bool is_doubtful =
          keys.treats_as(key, "renamed") ? !stack.known.contains(argument.library) : stack.is_guessed(argument.library);
      scenario.hazards.push_back({kKey,
                                  fmt::format("{} {} has no key {}, so the trainer stops as it reads the config; {}",
                                              argument.library, stack.versions.at(argument.library), key,
                                              stack.is_at_least(argument.library, parse_version(argument.since))
                                                  ? "it was removed in " + argument.until
                                                  : "it came in " + argument.since),
                                  is_doubtful ? Severity::doubt : Severity::crash});
    }
  }
  if (const ModelSpec& model = scenario.model; !stack.is_at_least("transformers", model.first_release)) {
    scenario.hazards.push_back(
        {"model_not_in_version",
         fmt::format("transformers {} has no {} models, which came in {}", stack.versions.at("transformers"),
                     model.family->type, fmt::join(model.first_release, "."))});
  } else if (const Version& since = model.family->versions.modelled_since; !stack.is_at_least("transformers", since)) {
    throw InputError(fmt::format("transformers {} has early code for {} models, which is not modelled; use {} or later",
                                 stack.versions.at("transformers"), model.family->type, fmt::join(since, ".")));
  }
  if (reads_router_weight_directly(scenario) && scenario.model.quantization.method == Quantization::Method::bnb4) {
    scenario.hazards.push_back({"model_cannot_load",
                                "transformers 5 packs this model's routers into 4 bits, and then reads them as "
                                "matrices; use transformers 4.57.1"});
  }
  add_version_hazards(scenario);
  if (stack.missing.empty()) return;
  for (const std::string& package : sources.trainer->packages(sources)) {
    if (stack.missing.contains(package)) {
      scenario.hazards.push_back({kPackage, "the job needs " + package + ", which is not installed"});
    }
  }
}

void mend_start_hazard(const std::string& id, const KeyTable& keys, const std::vector<std::string>& switches,
                       Sources& sources) {
  if (id == kPackage) {
    for (const std::string& package : sources.trainer->packages(sources)) sources.stack.missing.erase(package);
  }
  if (id == kLoadsAhead) sources.environment.insert_or_assign(kSerialLoading, std::string("1"));
  if (id != kKey) return;
  for (const std::string& key : unknown_keys(sources, keys)) sources.train.erase(key);
  const Document given = sources.train;
  const Fields train(given);
  for (const std::string& key : rejected_keys(sources, keys)) {
    const bool is_grouped = key == "group_by_length" ? train.flag(key) : train.text(key) == "group_by_length";
    if (is_grouped && key == "group_by_length") sources.train.set("train_sampling_strategy", "group_by_length");
    if (is_grouped && key == "train_sampling_strategy") sources.train.set("group_by_length", true);
    if (key == "adafactor" && train.flag(key)) sources.train.set("optim", "adafactor");
    if (is_grouped || key == "adafactor" || !keys.moves_memory(key) || !train.is_active(key) ||
        std::ranges::count(switches, key) > 0) {
      sources.train.erase(key);
    }
    std::erase(sources.old_names, key);
  }
}

}  // namespace memplan
