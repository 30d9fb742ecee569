#include "trainers/common/version_hazards.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model_specs/job/setting.hpp"

namespace memplan {
namespace {

// peft/tuners/lora/layer.py, ParamWrapper.__init__, and utils/transformers_weight_conversion.py.
void add_expert_hazards(const AdaptedParameters& adapted, Scenario& scenario) {
  const Job& job = scenario.job;
  const std::string key = scenario.key_of(Setting::lora_targets);
  const auto add = [&](const std::string& cause_and_fix) {
    scenario.hazards.push_back(
        {"experts_cannot_be_adapted",
         fmt::format(
             "PEFT {} adapts the stacked experts' weights, and {}, or name only the attention's projections in {}",
             scenario.stack.versions.at("peft"), cause_and_fix, key)});
  };
  if (job.lora.dropout > 0) add("refuses dropout on them; set the adapters' dropout to 0");
  if (job.lora.is_dora) add("refuses DoRA on them; turn it off");
  if (adapted.names_half_of_pair) {
    add(fmt::format("refuses one of {} and {} without the other; name both", scenario.model.names.gate,
                    scenario.model.names.up));
  }
  // ZeRO-3 gathers the adapters, which are never called, only as part of a leaf.
  const bool is_leaf = scenario.stack.behaviour.lists_experts_as_leaves || job.recipe.marks_experts_as_leaves;
  if ((job.zero_stage() == 3 && !is_leaf) || (job.fsdp() != nullptr && job.fsdp()->version == 1) ||
      scenario.model.fused.experts) {
    throw InputError(
        fmt::format("{}: {}: PEFT then adapts the stacked experts, which is not modelled under FSDP 1, with Ascend's "
                    "fused experts, or "
                    "under ZeRO-3 for this model; use FSDP 2, or name only the attention's projections",
                    scenario.config, key));
  }
}

// peft/tuners/tuners_utils.py, _check_lora_target_modules_mamba.
void add_mamba_hazards(Scenario& scenario) {
  const Lora& lora = scenario.job.lora;
  const auto names_output = [](const std::string& name) {
    return name == kAllLinear || name.find("out_proj") != std::string::npos;
  };
  const bool adapts_output = lora.pattern.empty()
                                 ? lora.targets.empty() || std::ranges::any_of(lora.targets, names_output)
                                 : names_output(lora.pattern);
  if (scenario.job.tuning != Tuning::lora || !adapts_output || !scenario.stack.is_at_least("peft", {0, 20})) return;
  scenario.hazards.push_back(
      {"mamba_cannot_be_adapted",
       fmt::format("PEFT {} refuses an adapter on a Mamba layer's out_proj; list the other layers in {}",
                   scenario.stack.versions.at("peft"), scenario.key_of(Setting::lora_targets))});
}

// accelerate's utils/fsdp_utils.py, fsdp2_prepare_model, makes the head a unit apart from the root.
void add_head_unit_hazards(Scenario& scenario) {
  const ModelSpec& model = scenario.model;
  const auto stop = [&](const char* message) { scenario.hazards.push_back({"fsdp_setup_fails", message}); };
  // torch/distributed/fsdp/_fully_shard/_fsdp_state.py, FSDPState._validate_no_duplicate_params.
  if (model.head.ties_embeddings && !scenario.stack.is_at_least("accelerate", {1, 15})) {
    stop(
        "under FSDP 2, accelerate 1.14 puts tied embeddings into two units, which PyTorch refuses; use accelerate "
        "1.15");
  }
  // Nothing else in the head's unit runs before the loss, so nothing has gathered it.
  if (model.liger.loss && !model.head.ties_embeddings && (scenario.job.tuning == Tuning::lora || model.vision)) {
    stop(
        "under FSDP 2 from accelerate 1.14 on, Liger's loss finds this model's head still sharded; turn Liger off, or "
        "use "
        "DeepSpeed");
  }
}

}  // namespace

AdaptedParameters adapted_parameters_of(const Scenario& scenario) try {
  return adapted_parameters(scenario.job, scenario.model, scenario.stack.behaviour);
} catch (const SettingError& error) {
  throw InputError(fmt::format("{}: {}: {}", scenario.config, scenario.key_of(error.setting()), error.what()));
}

void add_version_hazards(Scenario& scenario) {
  if (scenario.job.checkpoints && !scenario.stack.behaviour.family_checkpoints) {
    const Family& family = *scenario.model.family;
    scenario.hazards.push_back(
        {"model_cannot_load", fmt::format("transformers refuses checkpointing for {} models before {}.{}", family.type,
                                          family.versions.checkpoints_since[0], family.versions.checkpoints_since[1])});
  }
  if (scenario.stack.behaviour.family_refuses_sdpa && scenario.job.attention == Attention::sdpa) {
    scenario.hazards.push_back(
        {"model_cannot_load", fmt::format("transformers {} does not run {} models with SDPA; choose eager attention or "
                                          "FlashAttention-2 with {}",
                                          scenario.stack.versions.at("transformers"), scenario.model.family->type,
                                          scenario.key_of(Setting::attention))});
  }
  if (const Fsdp* fsdp = scenario.job.fsdp(); fsdp && fsdp->version == 2 && scenario.stack.behaviour.fsdp2_wraps_ends) {
    add_head_unit_hazards(scenario);
  }
  if (scenario.model.mamba() != nullptr) add_mamba_hazards(scenario);
  if (const AdaptedParameters adapted = adapted_parameters_of(scenario); adapted.any()) {
    add_expert_hazards(adapted, scenario);
  }
}

}  // namespace memplan
