#include "trainers/trl/scenario.hpp"

#include <fmt/format.h>

#include "support/fields.hpp"
#include "trainers/common/back_end_hazards.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/lengths.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/common/scenario.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/trl/job.hpp"
#include "trainers/trl/keys.hpp"
#include "trainers/trl/refusals.hpp"

namespace memplan::trl {
namespace {

// scripts/sft.py and dpo.py, main, pass `dtype=None` on, which overwrites the one in config.json. transformers 4 then
// loads float32, and transformers 5 whatever the weights' files hold.
DType loaded_dtype(const Sources& sources, Warnings& warnings) {
  const auto named_in = [&](const Document& document) {
    return choose<DType>(Fields(document), "dtype",
                         {{"auto", sources.model->dtype},
                          {"bfloat16", DType::bf16},
                          {"float16", DType::fp16},
                          {"float32", DType::fp32}});
  };
  if (Fields(sources.train).has("dtype")) return named_in(sources.train);
  const bool follows_weights = sources.stack.behaviour.keeps_checkpoint_dtype_by_default;
  if (follows_weights && sources.others.contains(kWeights)) return named_in(sources.others.at(kWeights));
  if (sources.model->dtype == DType::fp32 || (follows_weights && sources.model->source == "catalog")) {
    return sources.model->dtype;
  }
  warnings.push_back(
      {"weights_in_float32",
       fmt::format("dtype is not set, so {}; dtype: auto loads them as {}, in half the memory",
                   follows_weights
                       ? "the weights are loaded as their files have them; those are not here, and float32 is assumed"
                       : "the weights are loaded as float32",
                   name_of(sources.model->dtype))});
  return DType::fp32;
}

// scripts/utils.py, TrlParser.parse_args_and_config, sets the variables of the config's `env` section.
Sources with_own_variables(Sources sources) {
  const Fields section = Fields(sources.train).section("env");
  for (const std::string& name : section.keys()) sources.environment[name] = section.text(name);
  return sources;
}

void add_hazards(const Sources& sources, Scenario& scenario) {
  add_start_hazards(sources, train_keys(), scenario);
  add_back_end_hazards(sources, scenario.job.tuning == Tuning::lora, scenario);
  if (scenario.job.is<Dpo>() && scenario.stack.is_at_least("transformers", {5})) {
    scenario.hazards.push_back(
        {"trl_dpo_needs_transformers_4",
         "`trl dpo` 0.24 stops with an AttributeError on transformers 5; use transformers 4.57"});
  }
}

std::vector<std::string> keys_that_matter(const Job& job) {
  std::vector<std::string> keys = {"use_peft", "max_length", "dtype", "attn_implementation"};
  if (job.tuning == Tuning::lora) keys.insert(keys.end(), {"lora_r", "lora_target_modules"});
  return keys;
}

}  // namespace

Scenario read_scenario(const Sources& sources) {
  const Fields train(sources.train);
  refuse_inputs(sources);
  Scenario scenario = scenario_of(sources);
  Job& job = scenario.job = read_job(sources, scenario.warnings);
  refuse_past_limit(sources, scenario);
  read_deepspeed_or_fsdp(sources, scenario);

  ModelSpec& model = scenario.model;
  model.dtype = loaded_dtype(sources, scenario.warnings);
  // transformers/integrations/liger.py, apply_liger_kernel. Without labels, the fused loss does not run.
  if (job.uses_liger) model.liger = scenario.stack.behaviour.liger;
  model.liger.patches_built_model = true;
  model.liger.loss &= !job.is<Dpo>();
  if (job.reference == Reference::copy) {
    scenario.reference = model;
    scenario.reference->liger = {};
  }
  const char* streaming = train.flag("dataset_streaming") ? "dataset_streaming"
                          : train.flag("streaming")       ? "streaming"
                                                          : nullptr;
  apply_dataset(sources, {.streaming_key = streaming}, scenario);
  refuse_combinations(train, scenario);
  refuse_remote_code(train, scenario, train.flag("trust_remote_code"));
  add_hazards(sources, scenario);
  warn_of_stacked_experts(scenario);
  scenario.assumed = defaulted_keys(train, job, keys_that_matter(job));
  apply_environment(with_own_variables(sources), {}, scenario);
  warn_of_assumed_memory(scenario.cluster.device, scenario.warnings);
  return scenario;
}

}  // namespace memplan::trl
