// What to do about a cause, as far as the log shows where it struck.

#include <fmt/format.h>

#include "planner/diagnosis/diagnosis.hpp"

namespace memplan {
namespace {

using enum Sign;

constexpr Count kFewWorkers = 4;
constexpr Count kSmallImage = Count{512} * 512;

struct Remedy {
  std::string advice;
  Fix fix;
};

std::string export_expandable(const LogFacts& log) {
  return "export " + allocator_variable(log.platform()) + "=expandable_segments:True";
}

Remedy for_long_sample(const LogFacts& log, const Trainer& trainer) {
  if (log.has(cache_too_short)) return {"lower vLLM's longest sequence, or give it a larger share of the card"};
  const std::string image_size = trainer.key_of(Setting::image_size);
  if (log.has(in_vision_tower) && !image_size.empty()) {
    return {"lower " + image_size + ", or use FlashAttention; the tower's memory grows with the pictures' patches",
            {.config = {fmt::format("{}: {}", image_size, kSmallImage)}}};
  }
  return {
      fmt::format("lower {} or {}; `memplan check --lengths` names the step and the sample, and `memplan plan` "
                  "keeps the length if it can",
                  trainer.key_of(Setting::cutoff), trainer.key_of(Setting::micro_batch))};
}

Remedy for_evaluation(const LogFacts& log, const Trainer& trainer) {
  if (trainer.key_of(Setting::eval_accumulation).empty() &&
      (log.eval_batch == 1 || log.has(in_gathering_predictions))) {
    return {"shorten the evaluation's samples, or evaluate in a run of its own"};
  }
  const std::string accumulation = trainer.key_of(Setting::eval_accumulation) + ": 1";
  if (log.has(in_gathering_predictions)) {
    return {"set " + accumulation + ", which moves the predictions to RAM after each batch", {{accumulation}}};
  }
  if (log.eval_batch == 1) {
    return {
        "the evaluation batch is already 1: shorten its samples or, if the job computes metrics, set " + accumulation,
        {{accumulation}}};
  }
  const std::string batch = trainer.key_of(Setting::eval_batch) + ": 1";
  if (log.has(in_own_evaluation) && !log.has(in_evaluation) && !log.eval_batch) {
    return {"give the script's evaluation a smaller batch, and run it under torch.no_grad(); the Trainer's key is " +
            trainer.key_of(Setting::eval_batch)};
  }
  return {"set " + batch + (log.eval_batch ? fmt::format("; it is {} now", *log.eval_batch) : ""), {{batch}}};
}

Remedy for_host(const LogFacts& log, const Trainer& trainer) {
  if (log.has(loader_killed) || log.has(loader_died)) {
    const std::string key = trainer.key_of(Setting::loader_workers);
    return {"lower " + key + "; each rank's workers hold their own batches, and in time their own copy of the data",
            {{key + ": 0"}}};
  }
  const std::string pinned = trainer.key_of(Setting::pinned_offload);
  if (log.has(in_pinning)) {
    return {"set " + pinned + ": false, or offload less; the system limits pinned memory, WSL2 most of all"};
  }
  if (log.has(in_preprocessing) || log.has(map_worker_died)) {
    const std::string key = trainer.key_of(Setting::preprocessing_workers);
    return {"use fewer workers for the dataset (" + key + "), or stream it; each worker holds its own batch of rows",
            {{fmt::format("{}: {}", key, kFewWorkers)}}};
  }
  const char* const need = "; `memplan check --host-memory` gives the need";
  if (log.has(in_saving)) {
    return {fmt::format("saving gathers the weights in one rank's RAM: add RAM or, under ZeRO-3, set {}: false{}",
                        trainer.key_of(Setting::gathered_save), need)};
  }
  if (log.has(in_loading) && !log.has(in_optimizer)) {
    return {fmt::format("each rank loads the model through RAM: add RAM, offload less, or run fewer ranks on a node{}",
                        need)};
  }
  return {fmt::format("add RAM or nodes or, if the job offloads, offload less or set {}: false{}", pinned, need)};
}

Remedy remedy_for(Cause cause, const LogFacts& log, const Trainer& trainer) {
  switch (cause) {
    case Cause::long_sample: return for_long_sample(log, trainer);
    case Cause::eval_batch: return for_evaluation(log, trainer);
    case Cause::host_memory: return for_host(log, trainer);
    case Cause::model_states:
      if (log.has(no_room_for_cache)) return {"give vLLM a larger share of the card, or more cards"};
      return {
          "shorter samples will not help: shard or offload the model, or use LoRA; `memplan plan` finds settings "
          "that fit"};
    case Cause::fragmentation:
      return {"set " + allocator_variable(log.platform()) + "=expandable_segments:True",
              {.shell = {export_expandable(log)}}};
    case Cause::other_process:
      return {"free the card, or choose others; nvidia-smi or npu-smi lists the processes",
              {.shell = {log.platform() == Platform::ascend ? "npu-smi info" : "nvidia-smi"}}};
    case Cause::int32_overflow:
      return {"use more ranks, ZeRO-3 with " + trainer.key_of(Setting::sub_group) +
                  " 1e9, or torch 2.9 with DeepSpeed 0.18.1",
              {.shell = {"pip install 'torch>=2.9' 'deepspeed>=0.18.1'"}}};
    case Cause::not_memory: return {"a smaller job is not the cure; look at the first error in the log"};
    case Cause::unknown: break;
  }
  return {"collect the whole log of every rank"};
}

}  // namespace

void add_remedy(Diagnosis& diagnosis, const LogFacts& log, const Trainer& trainer) {
  const Remedy remedy = remedy_for(diagnosis.cause, log, trainer);
  diagnosis.advice = {remedy.advice};
  diagnosis.fix = remedy.fix;
}

}  // namespace memplan
