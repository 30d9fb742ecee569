#include "trainers/common/training_arguments.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace memplan {
namespace {

constexpr Count kDefaultBatch = 8;
constexpr Range kBatch{1, kLargestBatch};

bool evaluates(const Fields& train) {
  const bool is_scheduled = train.choice("eval_strategy", {"no", "steps", "epoch"}) != "no";
  return is_scheduled || train.flag("do_eval") || train.flag("eval_on_start");
}

OptimizerKind read_optimizer(const Fields& train, const Behaviour& behaviour) {
  using enum OptimizerKind;
  if (train.flag("adafactor")) return adafactor;
  if (!train.has("optim")) return behaviour.fuses_adamw_by_default ? fused_adamw : adamw;
  return choose<OptimizerKind>(train, "optim",
                               {{"adamw_torch", adamw},
                                {"adamw_torch_fused", fused_adamw},
                                {"adamw_8bit", adamw_8bit},
                                {"adamw_bnb_8bit", adamw_8bit},
                                {"paged_adamw_8bit", paged_adamw_8bit},
                                {"paged_adamw_32bit", paged_adamw},
                                {"adamw_torch_8bit", torchao_adamw_8bit},
                                {"adamw_torch_4bit", torchao_adamw_4bit},
                                {"adafactor", adafactor},
                                {"sgd", sgd}});
}

}  // namespace

std::optional<DType> read_half_precision(const Fields& train, const Device& device, bool bf16_by_default) {
  const bool fp16 = train.flag("fp16");
  const bool bf16 = train.flag("bf16", bf16_by_default && !fp16);
  if (bf16 && fp16) train.fail("fp16", "transformers refuses it together with bf16; keep one");
  if (bf16 && !device.has_bf16) train.fail("bf16", device.name + " has no bfloat16; set bf16=false fp16=true");
  return bf16 || fp16 ? std::optional(bf16 ? DType::bf16 : DType::fp16) : std::nullopt;
}

void read_batches(const Fields& train, Job& job, Warnings& warnings) {
  job.batch = train.count("per_device_train_batch_size", kDefaultBatch, kBatch);
  job.accumulation = train.count("gradient_accumulation_steps", 1, {1, 1 << 20});
  if (evaluates(train)) job.eval_batch = train.count("per_device_eval_batch_size", kDefaultBatch, kBatch);
  if (job.eval_batch && !train.has("per_device_eval_batch_size") && job.batch < kDefaultBatch) {
    warnings.push_back(
        {"eval_batch_default", fmt::format("per_device_eval_batch_size is not set, so evaluation takes {} "
                                           "samples at a time where training takes {}",
                                           kDefaultBatch, job.batch)});
  }
}

std::optional<bool> asks_for_reentry(const Fields& train) {
  constexpr const char* kKey = "gradient_checkpointing_kwargs";
  if (!train.has(kKey)) return std::nullopt;
  const Document section = train.is_section(kKey) ? train.section_as_document(kKey)
                                                  : Document::parse_json(train.text(kKey), train.describe(kKey));
  const Fields arguments(section);
  for (const auto& [key, value] : section.root().items()) {
    if (key != "use_reentrant") arguments.fail(key, "of these arguments, only use_reentrant is modelled");
    if (value.is_string()) arguments.fail(key, "write true or false, without quotes");
  }
  return arguments.flag("use_reentrant", true);
}

void read_loop(const Sources& sources, Job& job) {
  const Fields train(sources.train);
  if (train.is_active("use_cache")) {
    train.fail("use_cache", "a KV cache in training is not modelled");
  }
  // Any other strategy varies the size of a micro-batch.
  train.choice("train_sampling_strategy", {"random", "sequential", "group_by_length"});
  job.adds_embedding_noise = train.has("neftune_noise_alpha");
  job.optimizer = read_optimizer(train, sources.stack.behaviour);
  // trainer_optimizer.py, _get_sgd. No other optimizer that is modelled gets these arguments.
  if (job.optimizer == OptimizerKind::sgd && train.is_active("optim_args") &&
      sources.stack.is_at_least("transformers", {5, 3})) {
    train.fail("optim_args", "SGD's arguments are not modelled; momentum keeps another copy of all that trains");
  }
  job.decays_weights = job.optimizer == OptimizerKind::sgd && train.number("weight_decay", 0, 0, 1e9) > 0;
  job.empty_cache_steps = train.count("torch_empty_cache_steps", 0, {.least = 0});
  job.saves_optimizer =
      !train.flag("save_only_model") && train.choice("save_strategy", {"steps", "epoch", "best", "no"}) != "no";
  job.resumes = train.is_active("resume_from_checkpoint") || !sources.checkpoint.empty();
  job.reloads_best = train.flag("load_best_model_at_end");
}

DataParallel read_ddp(const Fields& train, bool finds_unused_by_default) {
  DataParallel ddp{.finds_unused = train.flag("ddp_find_unused_parameters", finds_unused_by_default)};
  if (train.has("ddp_bucket_cap_mb")) ddp.bucket = train.count("ddp_bucket_cap_mb", 0, {1, 1 << 20}) * kMiB;
  return ddp;
}

}  // namespace memplan
