#include "trainers/axolotl/scenario.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "trainers/axolotl/checks.hpp"
#include "trainers/axolotl/config.hpp"
#include "trainers/axolotl/fsdp.hpp"
#include "trainers/axolotl/job.hpp"
#include "trainers/axolotl/recipe.hpp"
#include "trainers/common/back_end_hazards.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/lengths.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/common/scenario.hpp"
#include "trainers/common/start_hazards.hpp"

namespace memplan::axolotl {
namespace {

// As the readers of back ends take them: without the keys that are Axolotl's alone.
Sources for_back_end(const Sources& sources) {
  Sources launched = with_fsdp_in_launcher(sources);
  if (fsdp_version(sources) == 0) return launched;
  const Document given = launched.accelerate.value();
  const Fields section = Fields(given).section("fsdp_config");
  if (section.has("fsdp_mixed_precision_policy")) section.fail("fsdp_mixed_precision_policy", "not modelled");
  for (const char* key : {"fsdp_config.fsdp_final_state_dict_type", "fsdp_config.fsdp_cpu_offload_pin_memory"}) {
    launched.accelerate->erase(key);
  }
  return launched;
}

Media read_media(const Sources& sources, Warnings& warnings) {
  if (!takes_pictures(sources)) {
    if (!sources.media.asks_for_pictures()) return {};
    throw InputError(
        "--image-size, --images, --video-frames, --audio-seconds: this job takes only text; pictures need a model with "
        "a "
        "vision tower, and processor_type");
  }
  // utils/collators/mm_chat.py, MultiModalChatDataCollator.process_rows.
  warnings.push_back({"samples_not_cut",
                      "Axolotl does not cut samples with pictures, so the verdict holds only if none is longer than "
                      "sequence_len"});
  return media_of(sources.media, read_picture_limits(sources), *sources.model->vision, sources.tokens.has_value());
}

// Packing draws from PyTorch's global generator (core/trainers/base.py, _get_train_sampler).
void apply_lengths(Sources sources, Scenario& scenario) {
  if (!sources.data) return;
  const Document given = sources.train;
  const Fields train(given);
  const char* streaming = train.is_active("pretraining_dataset") ? "pretraining_dataset"
                          : train.flag("streaming")              ? "streaming"
                                                                 : nullptr;
  sources.train = schedule_arguments(sources);
  apply_dataset(sources, {.shuffles = !train.flag("curriculum_sampling"), .streaming_key = streaming}, scenario);
  if (!train.has("seed")) scenario.schedule.hides_order = "a config without seed";  // It shuffles anew in each run.
  for (const char* key : {"sample_packing", "balance_labels"}) {
    if (train.flag(key)) scenario.schedule.hides_order = key;
  }
}

std::vector<std::string> defaulted(const Fields& train, const Job& job) {
  std::vector<std::string> keys = {"adapter", "sequence_len", "micro_batch_size", "gradient_checkpointing",
                                   "optimizer"};
  if (!train.has("batch_size")) keys.emplace_back("gradient_accumulation_steps");
  if (!train.has("fp16")) keys.emplace_back("bf16");
  if (named_attention(train).empty()) keys.emplace_back("attn_implementation");
  if (job.eval_batch) keys.emplace_back("eval_batch_size");
  if (job.lora.kernels.mlp) keys.emplace_back("lora_mlp_kernel");
  std::erase_if(keys, [&](const std::string& key) { return train.has(key); });
  return keys;
}

}  // namespace

bool takes_pictures(const Sources& sources) {
  return sources.model->vision && Fields(sources.train).has("processor_type");
}

// Without `image_size`, a picture keeps its size up to the limit of Qwen's processors.
PictureLimits read_picture_limits(const Sources& sources) {
  constexpr Count kLargestSide = 3584;
  constexpr Count kMostFrames = 768;
  const Fields train(sources.train);
  if (train.is_list("image_size")) {
    train.fail("image_size", "a width and a height are not modelled; give the longer one");
  }
  const Count side = train.count("image_size", kLargestSide, {1, 1 << 16});
  return {.least_image_pixels = train.has("image_size") ? side * side : 0,
          .most_image_pixels = side * side,
          .most_frame_pixels = side * side,
          .most_frames = kMostFrames};
}

Scenario read_scenario(const Sources& given) {
  const Sources sources = as_parsed(given);
  const Fields train(sources.train);
  refuse_inputs(sources);
  Scenario scenario = scenario_of(sources);
  Job& job = scenario.job = read_job(sources, scenario.warnings);
  if (job.packs && scenario.tokens) scenario.tokens = std::max(*scenario.tokens, job.cutoff);  // Samples fill each row.
  refuse_past_limit(sources, scenario);
  const Sources launched = for_back_end(sources);
  read_deepspeed_or_fsdp(launched, scenario);
  if (job.fsdp()) apply_own_fsdp(sources, scenario);
  apply_recipe(sources, scenario);
  scenario.media = read_media(sources, scenario.warnings);
  scenario.schedule.evaluates_first = Fields(schedule_arguments(sources)).flag("eval_on_start");
  apply_lengths(sources, scenario);

  refuse_combinations(sources, scenario);
  refuse_remote_code(train, scenario, train.flag("trust_remote_code"));
  add_start_hazards(sources, train_keys(), scenario);
  add_back_end_hazards(launched, job.tuning == Tuning::lora || !job.choices.empty(), scenario);
  add_own_hazards(sources, scenario);
  warn_of_stacked_experts(scenario);
  scenario.assumed = defaulted(train, job);
  apply_environment(sources, {"AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK"}, scenario);
  warn_of_assumed_memory(scenario.cluster.device, scenario.warnings);
  return scenario;
}

}  // namespace memplan::axolotl
