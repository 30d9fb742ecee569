#include "trainers/swift/megatron/scenario.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/data.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/lengths.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/common/scenario.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/swift/job.hpp"
#include "trainers/swift/keys.hpp"
#include "trainers/swift/media.hpp"
#include "trainers/swift/megatron/job.hpp"
#include "trainers/swift/megatron/keys.hpp"
#include "trainers/swift/megatron/layout.hpp"

namespace memplan::swift::megatron {
namespace {

bool is_listed(const char* support, const std::string& type) {
  static const Table kFamilies = trainers_table("swift/megatron/families.tsv");
  for (std::size_t row = 0; row < kFamilies.size(); ++row) {
    if (kFamilies.cell(row, "support") == support &&
        std::ranges::count(split(kFamilies.cell(row, "families"), ' '), type) > 0) {
      return true;
    }
  }
  return false;
}

void refuse_model(const Fields& train, const ModelSpec& model) {
  const std::string type(model.family->type);
  if (is_listed("refused", type)) train.fail("model", type + " models on Megatron are not modelled");
  if (!is_listed("modelled", type)) {
    train.fail("model", fmt::format("ms-swift does not run {} models on Megatron; use `swift sft`", type));
  }
  const Quantization::Method method = model.quantization.method;
  if (method != Quantization::Method::none && method != Quantization::Method::dequantized) {
    train.fail("model", "Megatron does not load these quantized weights; name the model in 16 bits");
  }
}

void refuse_inputs(const Sources& sources) {
  const Fields train(sources.train);
  refuse_model(train, *sources.model);
  if (sources.accelerate) {
    throw InputError("--accelerate: `megatron` starts its ranks with torchrun, and reads no such config");
  }
  train.choice("bridge_backend", {"mcore-bridge"});
  train.choice("router_replay_mode", {"disabled"});
  for (const std::string& key : train.keys()) {
    if (train_keys().treats_as(key, "shape") && train.has(key)) {
      train.fail(key, "changing the model in this way is not modelled; name a folder whose config.json has the change");
    }
  }
}

void refuse_combinations(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Device& device = scenario.cluster.device;
  if (scenario.job.half_precision == DType::bf16 && !device.has_bf16) {
    train.fail("torch_dtype", device.name + " has no bfloat16; set it to float16");
  }
  constexpr int kAmpere = 80;
  if (device.platform == Platform::cuda && device.compute_capability < kAmpere) {
    train.fail("attention_backend", device.name + " has no fused attention, and Megatron without it is not modelled");
  }
}

// mcore-bridge widens an FP8 checkpoint as it loads it. New tokens may outgrow the embeddings, which are then padded.
void load_model(const Sources& sources, Scenario& scenario) {
  constexpr Count kVocabularyMultiple = 128;
  constexpr Range kFurtherTokens{0, 16};
  const Fields train(sources.train);
  ModelSpec& model = scenario.model;
  model.dtype = scenario.job.half_precision.value();
  model.quantization = {};
  model.fused = scenario.job.megatron()->kernels;
  if (sources.others.contains(kNewTokens)) {
    model.vocabulary =
        round_up(model.vocabulary + Fields(sources.others.at(kNewTokens)).required_count("count", {.least = 0}),
                 kVocabularyMultiple);
  }
  if (const Count labels = read_labels(sources); labels > 0) model.head = {.labels = labels};
  model.head.further_tokens = train.count("mtp_num_layers", 0, kFurtherTokens);
}

// MegatronArguments.init_iters, in the keys of transformers' Trainer. Epochs count wherever the data has a length.
void read_schedule(Sources sources, Scenario& scenario) {
  const Document written = sources.train;
  const Fields train(written);
  const bool streams = train.flag("streaming");
  if (streams || (train.has("train_iters") && !train.has("num_train_epochs"))) {
    sources.train.set("max_steps", train.required_count("train_iters"));
  }
  if (scenario.job.eval_batch) sources.train.set("eval_strategy", train.text("save_strategy", "steps"));
  if (!train.has("eval_steps")) sources.train.set("eval_steps", train.count("save_steps", 500));
  apply_dataset(sources, {.streaming_key = streams ? "streaming" : nullptr}, scenario);
}

// `language_model_only` leaves out the vision tower.
Sources as_built(Sources sources) {
  add_own_variables(sources.train, sources.environment);
  if (sources.model->vision && Fields(sources.train).flag("language_model_only")) {
    auto model = std::make_shared<ModelSpec>(*sources.model);
    model->vision.reset();
    sources.model = model;
  }
  return sources;
}

std::vector<std::string> defaulted_keys(const Fields& train, const Scenario& scenario) {
  std::vector<std::string> keys = {"tuner_type",       "max_length",        "torch_dtype",
                                   "micro_batch_size", "global_batch_size", "recompute_granularity"};
  if (scenario.job.tuning == Tuning::lora) keys.insert(keys.end(), {"lora_rank", "target_modules"});
  if (scenario.model.vision) keys.insert(keys.end(), {"freeze_vit", "freeze_aligner"});
  std::erase_if(keys, [&](const std::string& key) { return train.has(key); });
  return keys;
}

}  // namespace

Scenario read_scenario(Sources sources) {
  sources = as_built(std::move(sources));
  const Fields train(sources.train);
  refuse_inputs(sources);
  Scenario scenario = scenario_of(sources);
  scenario.job = megatron::read_job(sources, scenario.warnings);
  refuse_past_limit(sources, scenario);
  load_model(sources, scenario);
  scenario.media = read_media(sources);
  if (sources.data) read_schedule(sources, scenario);
  refuse_combinations(sources, scenario);
  add_start_hazards(sources, train_keys(), scenario);
  scenario.assumed = defaulted_keys(train, scenario);
  std::vector<std::string> variables = own_variables();
  variables.insert(variables.end(), {kOwnLinearAttention, kOwnLinearAttentionOf40, "CUDA_DEVICE_MAX_CONNECTIONS"});
  apply_environment(sources, variables, scenario);
  warn_of_assumed_memory(scenario.cluster.device, scenario.warnings);
  return scenario;
}

}  // namespace memplan::swift::megatron
