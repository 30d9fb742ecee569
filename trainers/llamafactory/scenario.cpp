#include "trainers/llamafactory/scenario.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/fields.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/lengths.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/common/scenario.hpp"
#include "trainers/common/unsloth.hpp"
#include "trainers/llamafactory/adapter.hpp"
#include "trainers/llamafactory/hazards.hpp"
#include "trainers/llamafactory/job.hpp"
#include "trainers/llamafactory/media.hpp"
#include "trainers/llamafactory/megatron.hpp"
#include "trainers/llamafactory/methods.hpp"
#include "trainers/llamafactory/recipe.hpp"
#include "trainers/llamafactory/refusals.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

void read_back_ends(const Sources& sources, Scenario& scenario) {
  Job& job = scenario.job;
  if (asks_for_megatron(sources)) {
    const Megatron megatron = read_megatron(sources, job, scenario.warnings);
    job.parallelism = megatron;
    if (megatron.layout.experts > 1) {  // Every row is then padded to the cutoff.
      job.packs = true;
      if (scenario.tokens) scenario.tokens = std::max(*scenario.tokens, job.cutoff);
    }
  } else {
    warn_of_megatron_keys(Fields(sources.train), scenario.warnings);
  }
  read_deepspeed_or_fsdp(sources, scenario);
  const Fsdp* fsdp = job.fsdp();
  if (fsdp != nullptr && fsdp->version == 2 && fsdp->is_launched && Release(sources.stack).fsdp2_forbids_reentry() &&
      job.checkpointing == Checkpointing::reentrant && !Fields(sources.train).flag("gradient_checkpointing")) {
    job.checkpointing = Checkpointing::non_reentrant;
  }
}

// model/model_utils/quantization.py, configure_quantization, passes over a method that it does not know.
void warn_of_inactive_method(const Fields& train, Scenario& scenario) {
  if (!train.is_active("quantization_bit") || scenario.model.quantization.method != Quantization::Method::none) return;
  scenario.warnings.push_back(
      {"quantization_inactive",
       fmt::format("quantization_method: {} leaves the weights in 16 bits, since this LLaMA-Factory calls it {}",
                   train.text("quantization_method"), Release(scenario.stack).name_of_bitsandbytes())});
}

std::vector<std::string> keys_that_matter(const Scenario& scenario) {
  const Job& job = scenario.job;
  if (job.only_merges()) return {"export_device"};
  if (job.is<Chat>()) return {"cutoff_len", "max_new_tokens", "flash_attn"};
  std::vector<std::string> keys = {"stage", "finetuning_type", "cutoff_len"};
  if (job.tuning == Tuning::lora) keys.insert(keys.end(), {"lora_rank", "lora_target"});
  if (job.tuning == Tuning::freeze) keys.emplace_back("freeze_trainable_layers");
  if (scenario.model.vision) keys.insert(keys.end(), {"template", "image_max_pixels"});
  if (!job.megatron()) keys.emplace_back("flash_attn");
  return keys;
}

// launcher.py, launch.
void apply_launcher(const Sources& sources, Scenario& scenario) {
  const Environment& environment = sources.environment;
  Cluster& cluster = scenario.cluster;
  const bool uses_torchrun =
      sources.launch.launcher == Launcher::trainers && !sources.accelerate && !scenario.job.is<Chat>() &&
      (cluster.ranks > 1 || !scenario.job.data_parallel() || is_enabled(environment, "FORCE_TORCHRUN"));
  if (cluster.device.platform != Platform::cuda || !uses_torchrun || !Release(sources.stack).expands_segments() ||
      !is_enabled(environment, "OPTIM_TORCH", "1")) {
    return;
  }
  cluster.allocator = {.expandable_segments = true};
  cluster.may_expand_segments = false;
  const std::string variable = allocator_variable_in(environment, sources.stack, Platform::cuda);
  if (environment.contains(variable) && environment.at(variable) != "expandable_segments:True") {
    scenario.warnings.push_back(
        {"allocator_settings_overwritten",
         "LLaMA-Factory replaces " + variable + " with expandable_segments:True unless OPTIM_TORCH=0"});
  }
}

}  // namespace

Scenario read_scenario(const Sources& sources) {
  const Fields train(sources.train);
  Scenario scenario = scenario_of(sources);
  Job& job = scenario.job = read_job(sources, scenario.warnings);
  refuse_past_limit(sources, scenario);
  read_back_ends(sources, scenario);

  ModelSpec& model = scenario.model = as_loaded(*sources.model, train, "quantization_bit", scenario);
  model.fused = job.megatron() ? job.megatron()->kernels : v1_kernels(train, model, scenario.cluster.device);
  job.recipe = recipe_for(train, job, model, scenario.stack);
  const auto adapter = sources.others.find(kAdapter);
  apply_adapter(train, adapter == sources.others.end() ? std::nullopt : std::optional(adapter->second), model, job);
  if (job.reference == Reference::copy) {
    scenario.reference = as_loaded(*(sources.reference ? sources.reference : sources.model), train,
                                   "ref_model_quantization_bit", scenario);
  }

  apply_methods(train, scenario);
  scenario.media = read_media(sources, job);
  apply_dataset(sources, {!train.flag("disable_shuffling"), train.flag("streaming") ? "streaming" : nullptr}, scenario);
  refuse_combinations(sources, scenario);
  refuse_remote_code(train, scenario,
                     train.flag("trust_remote_code", !Release(sources.stack).asks_before_remote_code()));
  add_hazards(sources, scenario);
  warn_of_inactive_method(train, scenario);
  warn_of_stacked_experts(scenario);
  scenario.assumed = defaulted_keys(train, job, keys_that_matter(scenario));
  apply_environment(sources, {"OPTIM_TORCH", "FORCE_TORCHRUN", "USE_MCA", "ALLOW_EXTRA_ARGS"}, scenario);
  apply_launcher(sources, scenario);
  if (train.flag("use_unsloth")) apply_unsloth(train, "use_unsloth", train.text("quantization_bit") == "4", scenario);
  warn_of_assumed_memory(scenario.cluster.device, scenario.warnings);
  return scenario;
}

}  // namespace memplan::llamafactory
