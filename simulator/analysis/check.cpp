#include "simulator/analysis/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <utility>

#include "simulator/allocator/caching_allocator.hpp"
#include "simulator/analysis/dataset_run.hpp"
#include "simulator/analysis/hazards.hpp"
#include "simulator/analysis/max_tokens.hpp"
#include "simulator/analysis/run/runs.hpp"
#include "simulator/analysis/verdict.hpp"
#include "simulator/graph/lifetime_graph.hpp"
#include "simulator/loops/training.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

void add_rank(const RankPeak& peak, Report& report) {
  const auto known = std::ranges::find(report.ranks, peak.rank, &RankPeak::rank);
  if (known == report.ranks.end()) {
    report.ranks.push_back(peak);
  } else if (peak.allocated > known->allocated) {
    *known = peak;
  }
  if (peak.allocated > report.peak.allocated) report.peak = peak;
}

Bytes peak_with_linear_attention_kernels(Scenario faster) {
  faster.job.uses_linear_attention_kernels = true;
  Bytes peak = 0;
  for (const Workload& workload : workloads_of(faster)) {
    const Recording recording = record_training(faster, workload);
    peak =
        std::max(peak, replay_on_device(recording, faster.cluster.allocator, CachingAllocator::kUnlimited).allocated);
  }
  return peak;
}

void warn_of_linear_attention_fallback(Bytes saved, Report& report) {
  const std::string gain =
      saved < kGiB / 20 ? "not lower this job's peak" : fmt::format("save {:.1f} GiB", in_gib(saved));
  report.scenario.warnings.push_back(
      {"linear_attention_fallback",
       fmt::format("linear attention runs in plain PyTorch, which is slow; installing flash-linear-attention would {} "
                   "(--stack flash-linear-attention=0.5 says that it is installed)",
                   gain)});
}

bool is_timed(const Scenario& scenario) { return !scenario.job.is<Chat>() && scenario.cluster.device.rates.are_known; }

// A rank then builds only a part of the model.
bool is_cut_up(const Job& job) {
  return job.megatron() != nullptr || (job.deepspeed() != nullptr && job.deepspeed()->tensor_ranks > 1);
}

// What the replays find that the report does not show as it is.
struct Replayed {
  ParameterCounts parameters;
  std::optional<std::pair<FailedRequest, Workload>> first_failure;
};

// Records and replays each workload, and keeps the worst of each figure in the report. It tells what the search for
// `max_tokens` needs as soon as that is known.
Replayed replay_all(const Scenario& scenario, const std::vector<Workload>& workloads, Report& report,
                    std::promise<KnownLength> promised = {}) {
  Replayed replayed;
  KnownLength known{.is_worst_batch = !scenario.tokens && !scenario.data};
  for (const Workload& workload : workloads) {
    const auto shared = std::make_shared<const Recording>(record_training(scenario, workload));
    const Recording& recording = *shared;
    if (is_timed(scenario) && !scenario.job.megatron() && workload == timed_workload(scenario)) {
      report.speed = estimate_speed(recording.step, scenario);
    }
    replayed.parameters = recording.parameters;
    const LifetimeGraph lifetimes(recording);
    const TensorTotals tensors = lifetimes.totals();
    if (workload.rank == 0 && tensors.peak() > report.tensors.peak()) report.tensors = tensors;
    if (const HostUse host = replay_on_host(recording, scenario); host.peak > report.host.peak) report.host = host;
    auto [verdict, use, need] = judge_device(recording, scenario.cluster);
    report.verdict = std::max(report.verdict, verdict);
    if (need > report.need && (!known.recording || workload.rank != known.fullest_rank)) {
      known.fullest_rank = workload.rank;
      known.resident = tensors.resident;
      known.recording.emplace(scenario, workload, shared);
    }
    report.need = std::max(report.need, need);
    if (&workload == &workloads.back()) {
      known.tokens = scenario.data ? workload.train.length : scenario.longest_sample();
      known.need = report.need;
      known.host = report.host.peak;
      known.fits = report.verdict == Verdict::fits && holds(report.host, scenario.cluster);
      promised.set_value(std::exchange(known, {}));
    }
    if (use.failure) {
      if (!replayed.first_failure) replayed.first_failure.emplace(*use.failure, workload);
      use = replay_on_device(recording, scenario.cluster.allocator, CachingAllocator::kUnlimited);
    }
    add_rank({workload.rank, use.allocated, use.reserved, use.phase, lifetimes.bytes_by_role_at(use.peak_storage),
              workload, tensors.resident, use.peak_storage},
             report);
  }
  return replayed;
}

// The cache of a run outlasts its heaviest batch, and so is a part of the peak.
void add_run_to_verdict(Report& report) {
  if (!report.run) return;
  const LongRun& run = *report.run;
  // Where the lengths or their order are made up, the real run may well pass.
  if (run.fails_at) report.verdict = std::max(report.verdict, Verdict::tight);
  const bool is_whole_job = report.data && report.data->is_followed_whole && !run.fails_at;
  report.peak.reserved = std::max(is_whole_job ? report.peak.allocated : report.peak.reserved, run.most_reserved);
  for (RankPeak& rank : report.ranks) {
    if (rank.rank == report.peak.rank) rank.reserved = report.peak.reserved;
  }
}

bool run_fits(Scenario scenario, Count cutoff, Count rank, Count budget) {
  if (!scenario.data) {
    scenario.tokens.reset();
    return !seeded_run(scenario, rank, cutoff).fails_at;
  }
  scenario.job.cutoff = cutoff;
  Report report{.scenario = scenario};
  DatasetRun run(scenario, budget);
  replay_all(scenario, run.heaviest(), report);
  if (report.verdict != Verdict::fits || !holds(report.host, scenario.cluster)) return false;
  run.follow(report);
  add_run_to_verdict(report);
  return report.verdict == Verdict::fits;
}

// Batches in a row can waste more than the worst one does, so a cutoff is safe only once its own run has fitted.
Count longest_fitting_run(const Scenario& scenario, Count cutoff, Count rank, Count budget) {
  for (Count parts = 32; cutoff > 0 && !run_fits(scenario, cutoff, rank, budget);
       parts = std::max<Count>(parts / 2, 2)) {
    cutoff = round_length(cutoff - ceil_div(cutoff, parts));
  }
  return cutoff;
}

}  // namespace

bool lacks_linear_attention_kernels(const Scenario& scenario) {
  return scenario.model.delta_rule() != nullptr && !scenario.job.uses_linear_attention_kernels &&
         scenario.cluster.device.platform == Platform::cuda;
}

Count max_tokens_of(const Scenario& scenario) {
  const std::optional<Aim> aim =
      scenario.data || scenario.tokens ? std::nullopt : aim_at_max_tokens(scenario, scenario.longest_useful());
  if (!aim) return check(scenario, {.finds_holders = false, .is_brief = !scenario.data}).max_tokens;
  return find_max_tokens(scenario, scenario.longest_useful(), {.is_worst_batch = false}, aim, true);
}

Report check(const Scenario& scenario, const CheckOptions& options) {
  Report report{.scenario = scenario};
  const Count budget = options.is_brief ? kBriefReplay : kThoroughReplay;
  std::optional<DatasetRun> run;
  if (scenario.data) run.emplace(scenario, budget);
  const bool trains = !scenario.job.is<Chat>();
  report.tokens_searched = scenario.longest_useful();
  // Two tasks that last, since a thread that starts late may wait milliseconds for a core of its own.
  std::promise<KnownLength> promised;
  std::future<KnownLength> known = promised.get_future();
  const auto judge_and_explain = [&] {
    std::promise<KnownLength> owned = std::move(promised);  // An error breaks it, which ends the other task's wait.
    const Replayed replayed =
        replay_all(scenario, run ? run->heaviest() : workloads_of(scenario), report, std::move(owned));
    const ParameterCounts counts = is_cut_up(scenario.job) ? count_parameters(scenario) : replayed.parameters;
    report.total_parameters = counts.total;
    report.trainable_parameters = counts.trainable;
    if (is_timed(scenario) && !report.speed) report.speed = simulate_speed(scenario);
    if (const auto& first = replayed.first_failure) {
      report.failure = describe_failure(first->first, scenario, first->second);
    }
    if (options.finds_holders) report.peak.holders = find_holders(scenario, report.peak.workload, report.peak.storage);
    if (run) {
      run->follow(report);
    } else if (trains) {
      report.run = seeded_run(scenario, report.peak.rank, scenario.longest_sample());
    }
    add_run_to_verdict(report);
  };
  std::optional<Bytes> faster_peak;
  const auto find_longest = [&] {
    const std::optional<Aim> aim = aim_at_max_tokens(scenario, report.tokens_searched);
    if (lacks_linear_attention_kernels(scenario)) faster_peak = peak_with_linear_attention_kernels(scenario);
    const KnownLength own = known.get();
    report.max_tokens = find_max_tokens(scenario, report.tokens_searched, own, aim);
    const bool trusts_allowance = options.is_brief && scenario.cluster.allocator.expandable_segments;
    if (run ? report.max_tokens < scenario.job.cutoff : trains && !trusts_allowance) {
      report.max_tokens = longest_fitting_run(scenario, report.max_tokens, own.fullest_rank, budget);
    }
  };
  run_all({judge_and_explain, find_longest});

  const bool has_unsafe_run = run ? report.verdict != Verdict::fits : report.run && report.run->fails_at;
  if (has_unsafe_run && report.max_tokens >= (run ? scenario.job.cutoff : scenario.longest_sample())) {
    report.max_tokens =
        longest_fitting_run(scenario, round_length(scenario.longest_sample() - 1), report.peak.rank, budget);
  }
  if (!holds(report.host, scenario.cluster)) report.verdict = std::max(report.verdict, Verdict::host_oom);
  if (run) run->add_safe_cutoff(report);
  warn_of_hazards(report);
  if (faster_peak) warn_of_linear_attention_fallback(report.peak.allocated - *faster_peak, report);
  return report;
}

}  // namespace memplan
