#include "simulator/strategies/tuning.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <regex>
#include <set>

#include "simulator/strategies/lora.hpp"
#include "simulator/strategies/lora_kernels.hpp"
#include "simulator/strategies/megatron/adapters.hpp"
#include "simulator/strategies/name_pattern.hpp"
#include "simulator/strategies/parameter_lora.hpp"
#include "support/text.hpp"

namespace memplan {

namespace {

using Names = std::vector<std::string>;

// Parts of the names of a vision-language model's modules.
Names projector_names() {
  return {"visual.merger", "multi_modal_projector", "embed_vision", "embed_audio", "audio_tower.proj"};
}

Names frozen_names(const ModelSpec& spec, const FrozenParts& frozen) {
  if (!spec.vision) return {};
  Names names = frozen.projector ? projector_names() : Names();
  if (frozen.tower) {
    names.insert(names.end(), {"visual.pos_embed", "visual.patch_embed", "visual.blocks", "vision_tower",
                               "vision_model", "audio_tower"});
  }
  if (frozen.tower && frozen.projector_has_deepstack) {
    names.insert(names.end(), {"visual.embeddings", "visual.post_", "visual.downsample"});
  }
  if (frozen.projector_has_deepstack ? frozen.projector : frozen.tower) names.emplace_back("visual.deepstack");
  if (frozen.language_model) names.insert(names.end(), {spec.names.decoder + std::string("."), spec.names.head});
  return names;
}

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

void require_among(Setting setting, const Names& names, const std::set<std::string>& known) {
  for (const std::string& name : names) {
    if (known.contains(name)) continue;
    throw SettingError(setting, fmt::format("{}: the model has no such module; use {}", name, fmt::join(known, ", ")));
  }
}

void check_freeze_names(const CausalLm& model, const Freeze& freeze) {
  std::set<std::string> in_layers = {"all"};
  std::set<std::string> outside_layers;
  for (const Parameter* parameter : model.parameters()) {
    const std::string& name = parameter->name;
    for (const char* index : {".0.", ".1."}) {
      const std::size_t at = name.rfind(index);
      if (at != std::string::npos) in_layers.insert(name.substr(at + 3, name.find('.', at + 3) - at - 3));
    }
    const auto starts_index = [](char a, unsigned char b) { return a == '.' && std::isdigit(b) != 0; };
    if (std::ranges::adjacent_find(name, starts_index) == name.end()) {
      outside_layers.insert(last_part(name.substr(0, name.rfind('.'))));
    }
  }
  require_among(Setting::trained_modules, freeze.modules, in_layers);
  require_among(Setting::trained_extra_modules, freeze.extra_modules, outside_layers);
}

// Each parameter whose name contains one of these trains, so `norm` takes in every norm.
Names trained_names(const CausalLm& model, const Job& job) {
  if (job.lora.trains_tower_whole) return frozen_names(model.spec(), FrozenParts());
  if (job.tuning != Tuning::freeze) return job.tuning == Tuning::full ? Names{""} : Names();
  const Freeze& freeze = job.freeze;
  check_freeze_names(model, freeze);
  Names parts = projector_names();
  parts.insert(parts.end(), freeze.extra_modules.begin(), freeze.extra_modules.end());
  const Count first = freeze.layers > 0 ? model.spec().depth() - freeze.layers : 0;
  for (Count layer = first; layer < first + std::abs(freeze.layers); ++layer) {
    for (const std::string& name : freeze.modules) {
      parts.push_back(fmt::format(".{}.{}", layer, name == "all" ? "" : name));
    }
  }
  return parts;
}

FrozenParts parts_without_adapters(const Job& job) { return job.lora.trains_tower_whole ? FrozenParts() : job.frozen; }

// PEFT's `modules_to_save`. They get no adapters.
std::set<Module*> copied_modules(const CausalLm& model, const Lora& lora) {
  std::set<Module*> copied;
  if (lora.whole_modules.empty()) return copied;
  for (const Module* named : model.modules()) {
    if (std::ranges::none_of(lora.whole_modules, [&](const auto& end) { return named->name().ends_with(end); })) {
      continue;
    }
    for (Module* module : named->modules()) {
      const auto* layer = dynamic_cast<const Linear*>(module);
      if ((layer != nullptr && layer->quantized) || last_part(module->name()) == "experts" ||
          !module->borrowed_parameters().empty()) {
        throw SettingError(Setting::whole_modules,
                           fmt::format("a copy of {} is not modelled; leave it out", module->name()));
      }
      if (!module->own_parameters().empty()) copied.insert(module);
    }
  }
  return copied;
}

// PEFT's tuners/tuners_utils.py, check_target_module_exists, matches a pattern against whole names.
Names names_that_match(const CausalLm& model, const std::string& text) {
  const NamePattern pattern(text, Setting::lora_targets);
  Names names;
  for (const Module* module : model.modules()) {
    if (pattern.matches(module->name())) names.push_back(module->name());
  }
  if (names.empty()) throw SettingError(Setting::lora_targets, "this pattern matches no module's whole name");
  return names;
}

void apply_choice(const CausalLm& model, const NamedChoice& choice) {
  const NamePattern pattern(choice.pattern, Setting::trained_modules);
  static const std::regex layer(R"((layers|blocks)\.\d+\.)");
  for (const Parameter* parameter : model.parameters()) {
    const std::string name = choice.sees_wrappers
                                 ? std::regex_replace(parameter->name, layer, "$&_checkpoint_wrapped_module.")
                                 : parameter->name;
    if (pattern.is_found_in(name)) parameter->tensor.set_requires_grad(choice.trains);
  }
}

// A target is the end of a name, or any part of it in a vision-language model.
std::vector<Module*> adapted_layers(const CausalLm& model, const Job& job, const std::set<Module*>& copied,
                                    const Trainer& trainer) {
  const ModelSpec& spec = model.spec();
  Names targets = job.lora.pattern.empty() ? job.lora.targets : names_that_match(model, job.lora.pattern);
  const bool asks_for_all = targets.empty() || std::erase(targets, kAllLinear) > 0;
  if (asks_for_all) std::ranges::copy(linear_names(model, job), std::back_inserter(targets));
  const auto fail = [&](const std::string& cause) {
    if (asks_for_all) {
      throw SettingError(Setting::lora_targets,
                         cause + "; in place of all linear layers, name those of the language model alone");
    }
    throw SettingError(Setting::lora_targets, fmt::format("{}: {}; {}, or some of {}", fmt::join(targets, ","), cause,
                                                          trainer.advice(Advice::on_all_linear_layers),
                                                          fmt::join(linear_names(model, job), ", ")));
  };
  const AdaptedParameters parameters = adapted_parameters(job, spec, runtime().behaviour);
  Names passed_over = frozen_names(spec, parts_without_adapters(job));
  passed_over.insert(passed_over.end(), {"visual.patch_embed", "projection_norm"});
  std::vector<Module*> layers;
  for (Module* module : model.modules()) {
    const std::string& name = module->name();
    const auto ends_name = [&](const std::string& target) {
      return name.ends_with(target) && (name.size() == target.size() || name[name.size() - target.size() - 1] == '.');
    };
    const bool is_targeted = spec.vision ? mentions_any(name, targets) && !mentions_any(name, passed_over)
                                         : std::ranges::any_of(targets, ends_name);
    const bool is_any_linear = job.lora.passes_all_linear && job.lora.targets.empty() && spec.vision;
    const bool is_linear =
        dynamic_cast<Linear*>(module) != nullptr && module != model.lm_head && !mentions_any(name, passed_over);
    const bool is_converted =
        std::ranges::any_of(parameters.lost_targets, ends_name) || (parameters.router > 0 && ends_name("gate"));
    if (!(is_any_linear ? is_linear : is_targeted) || is_converted || copied.contains(module)) continue;
    const bool is_embedding = module == model.embed_tokens && adapts_embedding(job, spec);
    if (!is_embedding && dynamic_cast<Linear*>(module) == nullptr) {
      fail("an adapter on " + name + ", which is no linear layer, is not modelled");
    }
    layers.push_back(module);
  }
  if (layers.empty() && !parameters.any()) fail("the model has no such linear layer");
  return layers;
}

}  // namespace

Names linear_names(const CausalLm& model, const Job& job) {
  const Names passed_over = frozen_names(model.spec(), {.tower = parts_without_adapters(job).tower, .projector = true});
  std::set<std::string> names;
  for (const Linear* layer : model.all<Linear>()) {
    if (layer != model.lm_head && !mentions_any(layer->name(), passed_over)) names.insert(last_part(layer->name()));
  }
  return {names.begin(), names.end()};
}

bool mentions_any(const std::string& name, const std::vector<std::string>& parts) {
  return std::ranges::any_of(parts, [&](const std::string& part) { return name.find(part) != std::string::npos; });
}

ModelSpec with_expert_breaks(ModelSpec spec, const Job& job) {
  if (spec.experts() == nullptr) return spec;
  if (job.tuning == Tuning::freeze) {
    const Count first = job.freeze.layers > 0 ? spec.depth() - job.freeze.layers : 0;
    spec.expert_breaks.insert({first, first + std::abs(job.freeze.layers)});
  }
  for (const Names* names : {&job.lora.targets, &job.lora.whole_modules}) {
    for (const std::string& name : *names) {
      for (const std::string& part : split(name, '.')) {
        const double index = parse_number(part).value_or(-1);
        if (index < 0 || index >= static_cast<double>(spec.experts()->count)) continue;
        spec.expert_breaks.insert({static_cast<Count>(index), static_cast<Count>(index) + 1});
      }
    }
  }
  return spec;
}

void apply_tuning(CausalLm& model, const Job& job, const Trainer& trainer) {
  const Names trained = trained_names(model, job);
  const Names frozen = frozen_names(model.spec(), job.frozen);
  for (const Parameter* parameter : model.parameters()) {
    parameter->tensor.set_requires_grad(mentions_any(parameter->name, trained) &&
                                        !mentions_any(parameter->name, frozen));
  }
  for (const NamedChoice& choice : job.choices) apply_choice(model, choice);
  if (job.tuning != Tuning::lora) return;
  const std::set<Module*> copied = copied_modules(model, job.lora);
  const std::vector<Module*> adapted =
      job.megatron() ? std::vector<Module*>() : adapted_layers(model, job, copied, trainer);
  for (Module* module : model.modules()) {
    if (copied.contains(module)) module->copy_parameters();
  }
  const bool are_units = job.fsdp() && job.fsdp()->wraps_adapters && job.recipe.widens_adapters;
  for (Module* module : adapted) {
    if (auto* layer = dynamic_cast<Linear*>(module)) {
      add_lora(*layer, job.lora, job.recipe.adapters_drop_out, are_units);
    } else {
      add_lora(*model.embed_tokens, job.lora, job.recipe.embeddings_require_gradients);
    }
  }
  add_parameter_lora(model, adapted_parameters(job, model.spec(), runtime().behaviour));
  if (job.megatron()) add_megatron_adapters(model, job);
  use_lora_kernels(model, job.lora, job.recipe.adapters_drop_out);
}

}  // namespace memplan
