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
#include "trainers/trl/job.hpp"
#include "trainers/trl/keys.hpp"
#include "trainers/trl/loading.hpp"
#include "trainers/trl/refusals.hpp"
#include "trainers/trl/release.hpp"

namespace memplan::trl {
namespace {

// scripts/utils.py, TrlParser.parse_args_and_config, sets the variables of the config's `env` section.
Sources with_own_variables(Sources sources) {
  const Fields section = Fields(sources.train).section("env");
  for (const std::string& name : section.keys()) sources.environment[name] = section.text(name);
  return sources;
}

void add_hazards(const Sources& sources, Scenario& scenario) {
  add_start_hazards(sources, train_keys(), scenario);
  add_back_end_hazards(sources, scenario.job.tuning == Tuning::lora, scenario);
  const Release release(sources);
  // trainer/sft_trainer.py looks for the hidden states in a backbone, and Llama 4's has a head of its own.
  if (fuses_head(scenario.job.recipe.loss) &&
      std::string_view(scenario.model.names.head).starts_with("language_model.")) {
    scenario.hazards.push_back({"loss_cannot_run",
                                "TRL's loss finds no hidden states in this model's output, so the first "
                                "step fails; set loss_type: nll"});
  }
  const bool has_reference = scenario.job.reference != Reference::none;
  if (has_reference && release.since({0, 13}) && !release.since({0, 27}) &&
      scenario.stack.is_at_least("transformers", {5})) {
    scenario.hazards.push_back(
        {"trl_dpo_needs_transformers_4",
         fmt::format("`trl {}` before 0.27 stops with an AttributeError on transformers 5; use transformers 4.57",
                     sources.command)});
  }
}

// trainer/sft_trainer.py, SFTTrainer.__init__, refuses to pack or join the samples of a dataset with images.
Media read_media(const Sources& sources, const Job& job) {
  const MediaRequest& request = sources.media;
  if (request.video_frames) throw InputError("--video-frames: TRL's collators take no video");
  if (takes_pictures(sources)) {
    return media_of(request, kPictureLimits, *sources.model->vision, sources.tokens.has_value());
  }
  if (!request.asks_for_pictures()) return {};
  if (!sources.model->vision) throw InputError("--image-size, --images: " + sources.model->name + " takes only text");
  Fields(sources.train)
      .fail(job.packs             ? "packing"
            : job.is_padding_free ? "padding_free"
                                  : "precompute_ref_log_probs",
            "TRL refuses it for a dataset with images");
}

// trainer/kto_trainer.py takes the samples in order. `shuffle_dataset` draws on NumPy's generator.
void read_order(const Sources& sources, Scenario& scenario) {
  const Fields train(sources.train);
  const char* streaming = train.flag("dataset_streaming") ? "dataset_streaming"
                          : train.flag("streaming")       ? "streaming"
                                                          : nullptr;
  apply_dataset(sources, {.shuffles = !scenario.job.is<Kto>(), .streaming_key = streaming}, scenario);
  if (train.flag("shuffle_dataset")) scenario.schedule.hides_order = "shuffle_dataset";
}

std::vector<std::string> keys_that_matter(const Job& job) {
  std::vector<std::string> keys = {"use_peft", "max_length", "dtype", "attn_implementation", "gradient_checkpointing"};
  if (job.tuning == Tuning::lora) keys.insert(keys.end(), {"lora_r", "lora_target_modules"});
  return keys;
}

}  // namespace

bool takes_pictures(const Sources& sources) {
  const Fields train(sources.train);
  return sources.model->vision && !train.flag("packing") && !(sources.command == "sft" && train.flag("padding_free")) &&
         !train.flag("precompute_ref_log_probs");
}

Scenario read_scenario(const Sources& sources) {
  const Fields train(sources.train);
  refuse_inputs(sources);
  Scenario scenario = scenario_of(sources);
  read_job(sources, scenario);
  const Job& job = scenario.job;
  refuse_past_limit(sources, scenario);
  load_models(sources, scenario);
  scenario.media = read_media(sources, job);
  read_order(sources, scenario);
  refuse_combinations(sources, scenario);
  refuse_remote_code(train, scenario, train.flag("trust_remote_code"));
  add_hazards(sources, scenario);
  warn_of_stacked_experts(scenario);
  scenario.assumed = defaulted_keys(train, job, keys_that_matter(job));
  apply_environment(with_own_variables(sources), {}, scenario);
  warn_of_assumed_memory(scenario.cluster.device, scenario.warnings);
  return scenario;
}

}  // namespace memplan::trl
