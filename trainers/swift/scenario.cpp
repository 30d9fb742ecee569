#include "trainers/swift/scenario.hpp"

#include <fmt/format.h>

#include "support/fields.hpp"
#include "trainers/common/back_end_hazards.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/lengths.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/common/scenario.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/common/trl_losses.hpp"
#include "trainers/common/unsloth.hpp"
#include "trainers/swift/back_ends.hpp"
#include "trainers/swift/defaults.hpp"
#include "trainers/swift/job.hpp"
#include "trainers/swift/keys.hpp"
#include "trainers/swift/media.hpp"
#include "trainers/swift/recipe.hpp"
#include "trainers/swift/refusals.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

void load_models(const Sources& sources, Scenario& scenario) {
  Job& job = scenario.job;
  ModelSpec& model = scenario.model = as_loaded(*sources.model, sources);
  if (job.reference == Reference::copy) {
    scenario.reference = as_loaded(*(sources.reference ? sources.reference : sources.model), sources);
  }
  if (leaves_out_speech(sources)) {
    model.idle_weights.clear();
    if (scenario.reference) scenario.reference->idle_weights.clear();
  }
  if (const Count labels = read_labels(sources); labels > 0) give_score_head(model, labels);
  job.recipe = recipe_for(sources, scenario);
  // transformers/integrations/liger.py, apply_liger_kernel. Without labels, the fused loss does not run.
  if (job.uses_liger) model.liger = scenario.stack.behaviour.liger;
  model.liger.patches_built_model = true;
  model.liger.loss &= std::holds_alternative<ModelLoss>(job.recipe.loss);
}

// dataloader/shard.py, BatchSamplerShard.
void read_order(const Sources& sources, Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  const bool deals_samples = has_own_loader(sources, job);
  const bool shuffles = !deals_samples || train.flag("train_dataloader_shuffle", true);
  apply_dataset(sources, {shuffles, train.flag("streaming") ? "streaming" : nullptr}, scenario);
  if (!scenario.data) return;
  Schedule& schedule = scenario.schedule;
  schedule.deals_samples = deals_samples;
  // The samples that are too long are dropped or split, which moves all the others.
  const std::string strategy = train.text("truncation_strategy", "delete");
  if (strategy != "left" && strategy != "right" && scenario.data->train.lengths.back().tokens > job.cutoff) {
    schedule.hides_order = "truncation_strategy: " + strategy;
  }
}

void add_hazards(const Sources& written, Scenario& scenario) {
  const Release release(written.stack);
  add_start_hazards(written, train_keys(), scenario);
  add_back_end_hazards(written, scenario.job.tuning == Tuning::lora, scenario);
  // pipelines/train/kto.py, prepare_kto_dataset, multiplies by the value before the default has been filled in.
  if (scenario.job.is<Kto>() && release.accumulates_by_default() &&
      !Fields(written.train).has("gradient_accumulation_steps") &&
      Fields(written.train).text("loss_type").find("apo_zero_unpaired") == std::string::npos) {
    scenario.hazards.push_back(
        {kKtoAccumulation,
         "for KTO, ms-swift stops with a TypeError unless gradient_accumulation_steps is set; set it"});
  }
  // transformers' trainer.py, Trainer.prediction_step, tells Liger to skip the logits, which needs the labels.
  if (scenario.job.uses_liger && scenario.job.eval_batch &&
      std::holds_alternative<TokenLosses>(scenario.job.recipe.loss) &&
      written.stack.is_at_least("transformers", {5, 15})) {
    scenario.hazards.push_back(
        {"liger_without_labels",
         "this loss keeps the labels from the model, so Liger stops at the first evaluation; set "
         "use_liger_kernel: false, or use a transformers before 5.15"});
  }
  // template/templates/qwen.py, Qwen3_5Template._post_encode.
  if (scenario.model.vision && scenario.model.delta_rule() != nullptr && scenario.job.is_padding_free &&
      !written.stack.is_at_least("transformers", {5, 9})) {
    scenario.hazards.push_back(
        {"model_not_in_version", "with packing or padding_free, ms-swift needs transformers 5.9 for this model"});
  }
  if (Fields(written.train).is_active("external_plugins") || Fields(written.train).is_active("custom_register_path")) {
    scenario.warnings.push_back(
        {"plugin_not_read", "the job loads Python files of its own, which are taken to change nothing but its data"});
  }
}

std::vector<std::string> keys_that_matter(const Scenario& scenario) {
  std::vector<std::string> keys = {"tuner_type", "max_length", "torch_dtype", "attn_impl"};
  if (scenario.job.tuning == Tuning::lora) keys.insert(keys.end(), {"lora_rank", "target_modules"});
  if (scenario.model.vision) keys.insert(keys.end(), {"freeze_vit", "freeze_aligner"});
  return keys;
}

}  // namespace

Scenario read_scenario(const Sources& written) {
  refuse_inputs(written);
  const Sources sources = with_defaults(written);
  Scenario scenario = scenario_of(sources);
  scenario.job = read_job(sources, scenario.warnings);
  refuse_past_limit(sources, scenario);
  read_back_ends(sources, scenario);
  load_models(sources, scenario);
  scenario.media = read_media(sources);
  read_order(sources, scenario);
  refuse_combinations(sources, scenario);
  add_hazards(written, scenario);
  warn_of_stacked_experts(scenario);
  scenario.assumed = defaulted_keys(Fields(written.train), scenario.job, keys_that_matter(scenario));
  std::erase(scenario.assumed, "bf16");  // It follows torch_dtype.
  apply_environment(sources, own_variables(), scenario);
  if (const Fields train(sources.train); train.text("tuner_backend") == "unsloth") {
    apply_unsloth(train, "tuner_backend", train.text("quant_bits") == "4", scenario);
  }
  warn_of_assumed_memory(scenario.cluster.device, scenario.warnings);
  return scenario;
}

}  // namespace memplan::swift
