#include "model_specs/job/adapted_parameters.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model_specs/job/setting.hpp"

namespace memplan {
namespace {

// PEFT has no table for gpt-oss, whose experts were always stacked, nor for the vision-language models.
bool converts_targets(const ModelSpec& model, const Behaviour& behaviour) {
  return behaviour.adapts_grouped_experts && !model.vision && model.experts()->router != ExpertsSpec::Router::biased;
}

// A trainer that lists the model's linear layers finds these names only on its dense layers and shared experts.
std::vector<std::string> targets_for_experts(const Lora& lora, const ModelSpec& model, const Behaviour& behaviour) {
  if (!lora.targets.empty()) return lora.targets;
  std::vector<std::string> names = {model.names.gate, model.names.up, model.names.down};
  const bool resolves = lora.passes_all_linear && behaviour.all_linear_adapts_experts;
  if (!resolves && model.mlp() == nullptr && model.experts()->shared_width == 0) names.clear();
  if (resolves ||
      (model.experts()->router == ExpertsSpec::Router::fp32_linear && !behaviour.routers_are_never_linear)) {
    names.emplace_back("gate");
  }
  return names;
}

void convert_targets(const Lora& lora, const ModelSpec& model, const Behaviour& behaviour, AdaptedParameters& adapted) {
  if (!lora.pattern.empty()) {
    throw SettingError(
        Setting::lora_targets,
        "from 0.19 on, PEFT looks for the stacked experts with a pattern too, which is not modelled; list the modules");
  }
  const std::vector<std::string> targets = targets_for_experts(lora, model, behaviour);
  const auto is_named = [&](const std::string& name) {
    for (const std::string& target : targets) {
      if (!target.ends_with('.' + name)) continue;
      throw SettingError(Setting::lora_targets,
                         fmt::format("{}: from 0.19 on, PEFT reads this as a name among the stacked experts, "
                                     "which is not modelled; write {} alone",
                                     target, name));
    }
    const bool is_among = std::ranges::count(targets, name) > 0;
    if (is_among && !behaviour.converted_targets_stay_on_layers) adapted.lost_targets.push_back(name);
    return is_among;
  };
  const bool has_gate = is_named(model.names.gate);
  const bool has_up = is_named(model.names.up);
  adapted.names_half_of_pair = has_gate != has_up;
  if (has_gate || has_up) adapted.gate_up = 2 * lora.rank;
  if (is_named(model.names.down)) adapted.down = lora.rank;
  if (is_named("gate")) adapted.router = lora.rank;
}

}  // namespace

AdaptedParameters adapted_parameters(const Job& job, const ModelSpec& model, const Behaviour& behaviour) {
  AdaptedParameters adapted;
  if (job.tuning != Tuning::lora || job.megatron() != nullptr) return adapted;
  const bool are_stacked = model.stacks_experts(behaviour.experts != ExpertsAre::looped_over_modules);
  const bool is_beside_mlp = are_stacked && model.experts()->router == ExpertsSpec::Router::scaled;
  const std::string experts = is_beside_mlp ? ".experts." : fmt::format(".{}.experts.", model.names.mlp);
  for (const std::string& name : job.lora.parameters) {
    const auto is = [&](const std::string& whole) { return are_stacked && whole.ends_with('.' + name); };
    if (is(experts + (model.experts() == nullptr || model.experts()->is_gated ? "gate_up_proj" : "up_proj"))) {
      adapted.gate_up = job.lora.rank;
    } else if (is(experts + "down_proj")) {
      adapted.down = job.lora.rank;
    } else {
      throw SettingError(
          Setting::lora_targets,
          fmt::format("{}: as parameters, only the two weights in {} of all layers are modelled, where transformers "
                      "stacks the experts",
                      name, experts.substr(1, experts.size() - 2)));
    }
  }
  if (are_stacked && converts_targets(model, behaviour)) convert_targets(job.lora, model, behaviour, adapted);
  return adapted;
}

bool adapts_embedding(const Job& job, const ModelSpec& model) {
  const auto names_it = [&](const std::string& target) { return target.ends_with(model.names.embedding); };
  return job.tuning == Tuning::lora && job.megatron() == nullptr && std::ranges::any_of(job.lora.targets, names_it);
}

}  // namespace memplan
