#include "trainers/swift/base_trainer.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "trainers/common/argument_types.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/common/launchers.hpp"
#include "trainers/swift/launch.hpp"
#include "trainers/swift/media.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

constexpr const char* kModelScope = "USE_MODELSCOPE_HUB";

// Each value becomes the text after a flag, so a config cannot leave one empty.
void refuse_empty_values(const Document& config) {
  for (const auto& [key, value] : config.root().items()) {
    if (key == "ENV" || !(value.is_null() || (value.is_array() && value.empty()))) continue;
    Fields(config).fail(key, "ms-swift does not take an empty value for the default; give it a value");
  }
}

// A config's `ENV` may place the job, and ms-swift looks for a model on ModelScope unless it is told otherwise.
Request with_config_variables(Request request, const Document& train, const Host& host) {
  Environment environment = read_environment(request.environment);
  if (!request.launch.is_pasted && Fields(train).has("ENV")) {
    std::vector<std::string> words = started_launcher(request, environment, host);
    words.emplace_back("swift");
    count_ranks(read_launcher(words), false, environment, request);
  }
  if (!Fields(train).flag("use_hf") && !is_enabled(environment, "USE_HF")) {
    environment.insert_or_assign(kModelScope, std::string("1"));
  }
  request.environment.clear();
  for (const auto& [name, value] : environment) request.environment.push_back(fmt::format("{}={}", name, value));
  return request;
}

}  // namespace

std::string BaseTrainer::package() const { return kPackage; }

// cli/main.py, parse_yaml_args, turns a config into flags, so that text is converted and a section is replaced whole.
Sources BaseTrainer::read(const Request& request, const Document& config, const Document& overrides,
                          const Host& host) const {
  refuse_empty_values(config);
  Document train = keys().with_present_names(config);
  train.update(keys().with_present_names(overrides));
  train = with_parsed_text(train, keys());
  Request own = with_config_variables(request, train, host);
  if (!Fields(overrides).has("ENV")) train.erase("ENV");  // They are the job's variables now, which a plan exports.
  for (const auto& [key, value] : overrides.root().items()) {
    if (value.is_null()) train.erase(key);
  }
  own.command = command_for(train, request.command);
  Sources sources = TransformersTrainer::read(own, train, {}, host);
  sources.environment.erase(kModelScope);
  sources.old_names = old_names_in(config, overrides);
  return sources;
}

std::string BaseTrainer::advice(Advice topic) const {
  switch (topic) {
    case Advice::on_misread_positions: return "use transformers 5.4, or attn_impl: sdpa";
    case Advice::on_all_linear_layers: return "use all-linear";
  }
  return "";
}

std::vector<std::string> BaseTrainer::keys_to_add(const Sources& sources) const {
  const Fields train(sources.train);
  std::vector<std::string> needed = unexpanded_keys(sources.train);
  if (!train.has("dataset") && !train.has("cached_dataset")) needed.emplace_back("dataset");
  return needed;
}

const TrainerReleases& BaseTrainer::releases() const { return all_releases(); }

PictureLimits BaseTrainer::picture_limits(const Sources& sources) const { return read_picture_limits(sources); }

UnseenData BaseTrainer::unseen_data(const Sources& sources) const {
  return {.has_pictures = sources.model->vision.has_value(), .is_streamed = Fields(sources.train).flag("streaming")};
}

}  // namespace memplan::swift
