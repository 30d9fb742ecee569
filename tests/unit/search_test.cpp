#include "planner/search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <map>
#include <set>

#include "simulator/analysis/check.hpp"
#include "simulator/analysis/estimate.hpp"
#include "simulator/analysis/verdict.hpp"
#include "support/memory_host.hpp"
#include "support/text.hpp"
#include "tests/unit/catch.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

struct Case {
  std::string settings;
  std::string device;
  Count devices = 1;
  std::optional<double> device_gib;
  std::optional<double> host_gib;
  Goal goal = Goal::speed;
};

const std::string kLora = " bf16=true per_device_train_batch_size=2 gradient_accumulation_steps=2";
const std::string kFull = " finetuning_type=full" + kLora;
const std::string kEval = " eval_strategy=steps";

const std::vector<Case> kCases = {
    {"Llama-3.1-8B" + kLora, "a100-80gb"},
    {"Llama-3.1-8B cutoff_len=8192" + kLora + kEval, "rtx-4090"},
    {"Llama-3.1-8B cutoff_len=16384" + kLora, "rtx-4090", 1, {}, {}, Goal::change},
    {"Llama-2-7b cutoff_len=512 flash_attn=disabled" + kLora, "a10g", 1, 12},
    {"Qwen3-8B cutoff_len=8192" + kFull, "a100-40gb", 8},
    {"Qwen3-8B cutoff_len=4096 deepspeed=ds_z2_config.json" + kFull, "l40s", 2, {}, 128},
    {"Qwen3-8B" + kFull, "rtx-3090", 1, {}, 100},
    {"Qwen3-8B" + kFull, "rtx-3090", 2, {}, 32},
    {"Qwen2.5-32B cutoff_len=16384 deepspeed=ds_z3_offload_config.json" + kFull, "ascend-910b3", 8, 40, 600},
    {"Qwen2.5-14B cutoff_len=4096" + kFull + kEval, "ascend-910b4-32gb", 4, {}, {}, Goal::change},
    {"Qwen2.5-7B finetuning_type=freeze cutoff_len=8192" + kLora, "l4", 2},
    {"Qwen2.5-72B cutoff_len=4096 deepspeed=ds_z3_config.json" + kLora, "h100-sxm", 4, 24},
    {"Llama-3.1-70B quantization_bit=4" + kLora, "a40", 1, 20},
    {"Llama-3.1-70B cutoff_len=8192" + kFull, "h200", 16, 40},
    {"Mistral-7B-v0.1 stage=dpo" + kLora, "rtx-4090", 1, 16},
    {"Llama-3.2-3B stage=dpo" + kFull, "a100-40gb", 4, 20},
    {"Qwen3-4B stage=rm" + kLora, "a10", 1, 10},
    {"Qwen3-1.7B stage=kto cutoff_len=4096" + kLora, "rtx-5090"},
    {"Qwen3-30B-A3B" + kLora, "a800-80gb", 2, 16},
    {"gemma-2-9b cutoff_len=4096" + kLora, "rtx-a6000", 1, 24},
    {"Qwen2.5-VL-7B cutoff_len=4096" + kLora, "l20", 1, 16},
    {"phi-4 stage=pt optim=adamw_8bit" + kFull, "h20-96gb", 2, 48},
    {"Llama-2-13b fp16=true per_device_train_batch_size=3 finetuning_type=full", "v100-32gb", 4},
    {"Qwen2.5-0.5B cutoff_len=256" + kFull, "h800", 2},
};

// Shallow enough to try every candidate, and deep enough for the estimates to carry on from fewer layers.
Sources sources_of(const Case& job, Count layers) {
  Sources sources = read_sources({.overrides = split("model_name_or_path=" + job.settings, ' '),
                                  .device = job.device,
                                  .devices = job.devices,
                                  .device_memory_gib = job.device_gib,
                                  .host_memory_gib = job.host_gib},
                                 MemoryHost());
  ModelSpec model = *sources.model;
  model.layers.resize(std::min(layers, model.depth()));
  sources.model = std::make_shared<ModelSpec>(model);
  return sources;
}

// Times every candidate, and simulates them in full from the cheapest on, with no bound and no inference.
std::optional<Candidate> exhaustive_best(const Choices& choices) {
  struct Way {
    Candidate candidate;
    Sources sources;
    bool needs_expansion;
  };
  std::multimap<double, Way> by_cost;
  for (const Candidate& candidate : choices.all()) {
    const std::optional<Sources> sources = choices.sources_of(candidate);
    if (!sources) continue;
    const double seconds = estimate(resolve(*sources)).step_seconds;
    for (const bool needs_expansion : {false, true}) {
      by_cost.emplace(choices.cost(candidate, seconds, needs_expansion), Way{candidate, *sources, needs_expansion});
    }
  }
  for (const auto& [cost, way] : by_cost) {
    if (!way.needs_expansion && !try_out(resolve(way.sources)).fits) continue;
    if (try_out(resolve(choices.expanded(way.sources))).fits) return way.candidate;
  }
  return std::nullopt;
}

std::string in_words(const std::optional<Candidate>& candidate) {
  if (!candidate) return "none";
  const auto& [sharding, buckets, recompute, batch, eval_batch, attention, uses_liger, reenters] = *candidate;
  return fmt::format(
      "stage {}, offloads {} and {}, pins {}, buckets {}, recompute {}, batches {} and {}, attention {}, Liger {}, "
      "reentrant {}",
      sharding.stage, sharding.offloads_optimizer, sharding.offloads_parameters, sharding.pins_memory,
      static_cast<int>(buckets), static_cast<int>(recompute), batch, eval_batch, static_cast<int>(attention),
      uses_liger, reenters);
}

TEST_CASE("the pruned search finds the best plan of the exhaustive one") {
  std::vector<Choices> all;
  std::vector<std::future<std::optional<Candidate>>> exhaustive;
  all.reserve(kCases.size());
  exhaustive.reserve(kCases.size());
  for (const Case& job : kCases) {
    exhaustive.push_back(
        std::async(exhaustive_best, std::cref(all.emplace_back(sources_of(job, 14), Constraints{.goal = job.goal}))));
  }
  std::set<int> stages;
  std::size_t planned = 0;
  for (std::size_t i = 0; i < kCases.size(); ++i) {
    INFO(kCases[i].settings << " on " << kCases[i].device);
    const std::optional<Found> found = Search(all[i], true).best([](const Candidate&) { return true; });
    const std::optional<Candidate> best = exhaustive[i].get();
    CHECK(in_words(best) == in_words(found ? std::optional(found->candidate) : std::nullopt));
    if (!found) continue;
    stages.insert(found->candidate.sharding.stage);
    ++planned;
  }
  CHECK(planned >= 20);
  CHECK(stages == std::set{Sharding::kNoDeepSpeed, 1, 2, 3});
}

TEST_CASE("an estimate has the time of the whole model, and no more than its memory") {
  for (const Case& job : kCases) {
    INFO(job.settings);
    const Scenario scenario = resolve(sources_of(job, 128));
    const Estimate estimated = estimate(scenario);
    const Report report = check(scenario);
    CHECK(std::abs(estimated.step_seconds / report.speed.value_or(Speed()).step_seconds - 1) < 0.02);
    CHECK(estimated.peak() <= report.peak.allocated + kMiB);
    CHECK(estimated.host <= report.host.peak);
  }
}

}  // namespace
}  // namespace memplan
