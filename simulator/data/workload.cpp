#include "simulator/data/workload.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "simulator/data/collator.hpp"
#include "simulator/strategies/model_share.hpp"
#include "simulator/strategies/zero/flat_layout.hpp"

namespace memplan {
namespace {

using Collator = BatchShape (*)(const Scenario&, Count samples, Count tokens);

Workload on_rank(Count rank, const Scenario& scenario, Count tokens, Collator batch) {
  const Job& job = scenario.job;
  Workload workload{rank, batch(scenario, job.batch, tokens)};
  if (job.eval_batch) workload.eval = batch(scenario, *job.eval_batch, tokens);
  return workload;
}

std::vector<Workload> on_each_rank(const Scenario& scenario, Count tokens, Collator batch) {
  std::vector<Workload> workloads;
  for (const Count rank : representative_ranks(scenario)) workloads.push_back(on_rank(rank, scenario, tokens, batch));
  return workloads;
}

}  // namespace

std::vector<Workload> exact_workloads(const Scenario& scenario, Count tokens) {
  return on_each_rank(scenario, tokens, &collate);
}

std::vector<Workload> worst_workloads(const Scenario& scenario, Count tokens) {
  std::vector<Workload> workloads = on_each_rank(scenario, tokens, &collate_ragged);
  // Of two neighbouring lengths, at least one is not aligned.
  if (!scenario.job.packs && tokens > 2 && may_copy_mask(scenario)) {
    std::ranges::copy(on_each_rank(scenario, tokens - 1, &collate_ragged), std::back_inserter(workloads));
  }
  for (Workload& workload : workloads) workload.routes_unevenly = scenario.job.megatron() != nullptr;
  const Count unpadded = round_down(tokens, scenario.job.recipe.padding_multiple);
  if (unpadded > 0 && is_worse_unmasked(scenario)) {
    const std::vector<Workload> unmasked = exact_workloads(scenario, unpadded);
    workloads.insert(workloads.begin(), unmasked.begin(), unmasked.end());
  }
  return workloads;
}

std::vector<Count> representative_ranks(const Scenario& scenario) {
  const DeepSpeed* config = scenario.job.deepspeed();
  if (const Megatron* megatron = scenario.job.megatron()) {
    std::vector<Count> ranks = representative_stages(scenario.model, megatron->layout);
    for (Count& stage : ranks) stage *= scenario.cluster.ranks / megatron->layout.pipeline;
    return ranks;
  }
  if (!config || config->stage == 0 || config->stage == 3) return {0};
  Recording unused;
  const Runtime state(unused, scenario.cluster.device, scenario.stack.behaviour);
  const TunedModel model(scenario);
  std::vector<Count> ranks = FlatLayout(model, *config, scenario.replicas()).representative_ranks();
  for (Count& rank : ranks) rank *= config->tensor_ranks;
  return ranks;
}

std::optional<BatchShape> eval_batch_of_dataset(const Scenario& scenario) {
  const Job& job = scenario.job;
  if (!job.eval_batch) return std::nullopt;
  const Split& split = scenario.data->eval;
  const Count tokens = split.rows.empty() || job.packs ? job.cutoff : split.longest(job.cutoff);
  const Count samples = split.rows.empty() || scenario.cluster.ranks > 1
                            ? *job.eval_batch
                            : std::min(*job.eval_batch, std::ssize(split.rows));
  if (is_worse_unmasked(scenario)) return collate(scenario, samples, round_up(tokens, job.recipe.padding_multiple));
  // A batch of shorter samples may have a mask that is not aligned, as that of an odd length never is.
  return collate_ragged(scenario, samples, may_copy_mask(scenario) && samples > 1 && !job.packs ? tokens | 1 : tokens);
}

std::vector<Workload> workloads_of(const Scenario& scenario) {
  if (scenario.tokens) return exact_workloads(scenario, *scenario.tokens);
  std::vector<Workload> workloads = worst_workloads(scenario, scenario.longest_sample());
  if (scenario.data) {
    for (Workload& workload : workloads) workload.eval = eval_batch_of_dataset(scenario);
  }
  return workloads;
}

Workload timed_workload(const Scenario& scenario) {
  const Job& job = scenario.job;
  const Count tokens = scenario.data && !job.packs
                           ? std::llround(scenario.data->train.mean_longest_of(job.batch, job.cutoff))
                           : scenario.longest_sample();
  return on_rank(0, scenario, tokens, scenario.tokens ? &collate : &collate_ragged);
}

}  // namespace memplan
