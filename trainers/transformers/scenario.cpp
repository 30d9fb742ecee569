#include "trainers/transformers/scenario.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "support/fields.hpp"
#include "trainers/common/back_end_hazards.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/lengths.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/common/scenario.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/transformers/job.hpp"
#include "trainers/transformers/keys.hpp"

namespace memplan::own_script {
namespace {

Media read_media(const Sources& sources) {
  const ModelSpec& model = *sources.model;
  if (model.vision && (!sources.media.video_frames || model.vision->frames > 1)) {
    return media_of(sources.media, read_picture_limits(sources), *model.vision, sources.tokens.has_value());
  }
  if (!sources.media.asks_for_pictures()) return {};
  throw InputError("--image-size, --images, --video-frames, --audio-seconds: " + model.name +
                   (model.vision ? " is modelled without video" : " takes only text"));
}

void refuse_for_weights(const Fields& train, const Scenario& scenario) {
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  if (job.half_precision == DType::fp16 && job.data_parallel() && job.tuning == Tuning::full &&
      model.dtype != DType::fp32) {
    train.fail("fp16",
               "PyTorch cannot unscale the gradients of 16-bit weights; load them as float32, or use DeepSpeed");
  }
  if (!model.quantization.packs()) return;
  if (job.tuning != Tuning::lora) {
    train.fail("use_lora", "the Trainer trains quantized weights only through adapters; set it to true");
  }
  if (job.fsdp() || job.zero_stage() == 3) {
    throw InputError(
        "quantized weights under ZeRO-3 or FSDP depend on how the script stores and casts them, and are not modelled");
  }
  if (scenario.cluster.device.platform == Platform::ascend) {
    throw InputError("quantized weights on Ascend are not modelled");
  }
}

void refuse_combinations(const Fields& train, const Scenario& scenario) {
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  if (job.attention == Attention::flash) {
    refuse_flash_attention(train, "attn_implementation", scenario.cluster.device, job, model);
  }
  if (job.uses_liger && !scenario.stack.behaviour.liger_knows_model) {
    train.fail("use_liger_kernel", fmt::format("Liger's kernels for {} models are not modelled", model.family->type));
  }
  if (job.ranks_per_model() > 1) train.fail("deepspeed", "tensor_parallel is not modelled for a script of one's own");
  if (job.zero_stage() == 3 && model.experts() && !scenario.stacks_experts() &&
      !scenario.stack.behaviour.lists_experts_as_leaves) {
    train.fail("deepspeed",
               "ZeRO-3 hangs on this model's experts unless the script marks them as leaves, which is not modelled; "
               "use stage 2");
  }
  if (job.fsdp() && (job.lora.is_dora || !job.lora.whole_modules.empty())) {
    throw InputError("use_dora and modules_to_save are not modelled under FSDP");
  }
  refuse_for_weights(train, scenario);
  refuse_for_back_end(train, scenario);
  refuse_remote_code(train, scenario, train.flag("trust_remote_code"));
}

// trainer.py, Trainer.evaluation_loop, keeps the logits for `compute_metrics` until `eval_accumulation_steps` moves
// them.
void read_metrics(const Fields& train, Scenario& scenario) {
  Job& job = scenario.job;
  if (!job.eval_batch || !train.flag("compute_metrics") || train.flag("prediction_loss_only")) return;
  constexpr Count kMostSamples = 1 << 20;
  const Count listed = scenario.data ? std::ssize(scenario.data->eval.rows) : 0;
  const Count batches =
      ceil_div(train.count("eval_samples", listed, {1, kMostSamples}), *job.eval_batch * scenario.cluster.ranks);
  const Count moved =
      train.flag("batch_eval_metrics") ? 1 : train.count("eval_accumulation_steps", batches, {1, kMostSamples});
  job.kept_eval_batches = batches > 0 ? std::min(batches, moved) : moved;
  if (job.kept_eval_batches == 0) train.fail("compute_metrics", "say how many samples it gets, as in eval_samples=500");
  const double samples =
      static_cast<double>(job.kept_eval_batches * scenario.cluster.ranks) * static_cast<double>(*job.eval_batch);
  if (samples * static_cast<double>(scenario.longest_useful() * scenario.model.vocabulary) > 1e17) {
    train.fail("compute_metrics", "the logits of so many samples fit on no device; set eval_accumulation_steps");
  }
}

// Each with the key that would say otherwise. The keys are returned.
std::vector<std::string> warn_of_assumptions(const Fields& train, Scenario& scenario) {
  const Job& job = scenario.job;
  std::vector<std::string> keys;
  std::vector<std::string> assumed;
  const auto assume = [&](bool applies, const char* key, const std::string& what) {
    if (!applies || train.has(key)) return;
    keys.emplace_back(key);
    assumed.push_back(fmt::format("{} ({})", what, key));
  };
  const bool is_lora = job.tuning == Tuning::lora;
  assume(true, "dtype", "loads the weights as float32");
  assume(true, "use_lora", is_lora ? "trains adapters" : "trains every weight");
  assume(!says_length(train), "max_length", fmt::format("lets samples have {} tokens", job.cutoff));
  assume(!train.has("use_flash_attn"), "attn_implementation", "keeps the default attention");
  assume(is_lora, "lora_r", fmt::format("uses rank {}", job.lora.rank));
  assume(is_lora, "lora_target_modules", "adapts all linear layers");
  assume(is_lora, "lora_dropout", fmt::format("drops {} of their input", job.lora.dropout));
  assume(quantized_bits(train) == 4, "double_quant", "does not quantize the scales");
  assume(scenario.model.vision.has_value(), "freeze_vision_tower", "trains the vision tower");
  assume(scenario.model.declared.has_remote_code && !scenario.model.uses_remote_code, "trust_remote_code",
         "runs transformers' code and not the checkpoint's");
  std::string message =
      "the script's code is not read, and is taken to be a plain use of the Trainer with the model's own loss";
  if (!assumed.empty()) {
    message +=
        fmt::format(" that {}; where it does otherwise, say so with KEY=VALUE before --", fmt::join(assumed, ", "));
  }
  scenario.warnings.push_back({"code_assumed", message});
  if (job.eval_batch && !train.flag("prediction_loss_only") && !train.has("eval_accumulation_steps") &&
      !train.has("compute_metrics")) {
    scenario.warnings.push_back(
        {"script_may_keep_logits",
         "if the script has compute_metrics without preprocess_logits_for_metrics, the logits of all evaluation "
         "samples pile up on the device; compute_metrics=true eval_samples=N counts them, and eval_accumulation_steps "
         "limits them"});
  }
  return keys;
}

}  // namespace

// Without a limit, Qwen's processors take pictures of up to 16,384 tokens.
PictureLimits read_picture_limits(const Sources& sources) {
  const Count most = Fields(sources.train).count("max_pixels", Count{16384} * 32 * 32, {1, Count{1} << 32});
  return {
      .least_image_pixels = Count{56} * 56, .most_image_pixels = most, .most_frame_pixels = most, .most_frames = 768};
}

Scenario read_scenario(const Sources& sources) {
  const Fields train(sources.train);
  Scenario scenario = scenario_of(sources);
  Job& job = scenario.job = read_job(sources, scenario.warnings);
  if (!says_length(train)) job.cutoff = std::min(job.cutoff, scenario.longest_supported());
  refuse_past_limit(sources, scenario);
  read_deepspeed_or_fsdp(sources, scenario);
  load_model(train, scenario);
  scenario.media = read_media(sources);
  // A script's `compute_metrics` would need the logits.
  scenario.stack.behaviour.evaluation_skips_logits &= train.flag("prediction_loss_only");
  apply_dataset(sources, {.streaming_key = train.flag("streaming") ? "streaming" : nullptr}, scenario);
  read_metrics(train, scenario);
  refuse_combinations(train, scenario);
  add_start_hazards(sources, train_keys(), scenario);
  add_back_end_hazards(sources, job.tuning == Tuning::lora, scenario);
  warn_of_stacked_experts(scenario);
  scenario.assumed = defaulted_keys(train, job, warn_of_assumptions(train, scenario));
  apply_environment(sources, {}, scenario);
  warn_of_assumed_memory(scenario.cluster.device, scenario.warnings);
  return scenario;
}

}  // namespace memplan::own_script
