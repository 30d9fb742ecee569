#include "planner/trade_offs.hpp"

#include <algorithm>

#include "planner/concessions.hpp"
#include "planner/edits.hpp"
#include "planner/layouts.hpp"
#include "planner/pins.hpp"
#include "planner/reach.hpp"
#include "simulator/analysis/speed.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

std::optional<Outline> on_megatron(const Sources& job, const Constraints& constraints) {
  const std::vector<LaidOut> layouts = best_layouts(job, constraints, 1);
  if (layouts.empty()) return std::nullopt;
  const Scenario scenario = resolve(layouts.front().sources);
  return Outline{layouts.front().sources, scenario, tokens_per_step(scenario) / layouts.front().step_seconds,
                 layouts.front().host};
}

// Empty where the allowance means nothing for this job.
std::optional<Prospect> prospect_of(const Sources& job, Allowance allowance, Constraints constraints) {
  const Scenario scenario = resolve(job);
  Prospect prospect{{allowance}};
  if (allowance == Allowance::quantization && scenario.job.tuning != Tuning::lora) {
    prospect.allowances.insert(prospect.allowances.begin(), Allowance::lora);
  }
  constraints.allowed.insert(prospect.allowances.begin(), prospect.allowances.end());
  if (allowance != Allowance::fsdp && allowance != Allowance::megatron) {
    const std::optional<Sources> base = conceded(job, allowance, constraints);
    if (!base) return std::nullopt;
    prospect.outline = Attempt(*base, constraints).outline();
    return prospect;
  }
  if (scenario.cluster.ranks == 1 || scenario.job.resumes || constraints.needs_deepspeed) return std::nullopt;
  if (allowance == Allowance::fsdp) {
    if (scenario.job.fsdp()) return std::nullopt;
    prospect.outline = Attempt(job, constraints).outline();
  } else {
    const bool is_offered =
        !scenario.key_of(Setting::megatron).empty() && scenario.model.family->ecosystem.has_megatron_model;
    if (!is_offered || scenario.job.tuning != Tuning::full) return std::nullopt;
    prospect.outline = on_megatron(job, constraints);
  }
  return prospect;
}

// Each is at least a quarter shorter than the last.
std::vector<Count> shorter_cutoffs(const Scenario& planned) {
  constexpr Count kGrain = 64;
  constexpr Count kShortestWithoutLengths = 512;
  std::vector<Count> cutoffs;
  const auto add = [&](Count cutoff) {
    if (4 * cutoff <= 3 * (cutoffs.empty() ? planned.longest_sample() : cutoffs.back())) cutoffs.push_back(cutoff);
  };
  if (planned.data) {
    for (const double share : {0.999, 0.99, 0.95, 0.9}) {
      add(round_up(planned.data->train.length_that_covers(share), kGrain));
    }
  } else if (offloads(planned.job)) {
    for (const Count parts : {2, 4}) add(std::max(round_cutoff(planned.job.cutoff / parts), kShortestWithoutLengths));
  }
  return cutoffs;
}

CutoffTrade trade_of(const Outline& outline, const Scenario& given) {
  CutoffTrade trade{outline.scenario.job.cutoff, outline};
  if (!given.data) return trade;
  const Split& split = given.data->train;
  const auto kept = static_cast<double>(split.total_tokens(trade.cutoff));
  trade.samples_cut = split.longer_than(trade.cutoff, given.job.cutoff);
  trade.share_of_tokens_cut = 1 - kept / static_cast<double>(split.total_tokens(given.job.cutoff));
  trade.seconds_per_epoch = kept * (given.job.takes_pairs() ? 2 : 1) / outline.tokens_per_second;
  return trade;
}

}  // namespace

std::vector<Prospect> prospects_of(const Sources& job, const Constraints& constraints,
                                   const std::optional<Outline>& best) {
  const bool is_stuck = !best || offloads(best->scenario.job);
  std::vector<std::optional<Prospect>> tried(kAllowanceNames.size());
  run_each(tried.size(), [&](std::size_t i) {
    const auto allowance = static_cast<Allowance>(i);
    const bool could_help = allowance == Allowance::packing ? best.has_value() : is_stuck;
    if (could_help && !constraints.allows(allowance)) tried[i] = prospect_of(job, allowance, constraints);
  });
  std::vector<Prospect> prospects;
  for (const std::optional<Prospect>& prospect : tried) {
    if (prospect && (!best || (prospect->outline && is_worth_conceding(*best, *prospect->outline)))) {
      prospects.push_back(*prospect);
    }
  }
  return prospects;
}

std::vector<CutoffTrade> cutoff_trades(const Sources& job, const Constraints& constraints, const Outline& best) {
  const Scenario given = resolve(job);
  if (given.job.packs || given.tokens || Pins(constraints.kept, given).holds(Setting::cutoff)) return {};
  const std::vector<Count> cutoffs = shorter_cutoffs(best.scenario);
  std::vector<std::optional<Outline>> outlines(cutoffs.size());
  run_each(cutoffs.size(), [&](std::size_t i) {
    const Sources shorter = edited(job, {.cutoff = cutoffs[i]});
    if (runs(shorter)) outlines[i] = Attempt(shorter, constraints).outline();
  });
  std::vector<CutoffTrade> trades = {trade_of(best, given)};
  for (const std::optional<Outline>& outline : outlines) {
    if (outline && (given.data || is_a_crawl_beside(best, *outline))) trades.push_back(trade_of(*outline, given));
  }
  return trades.size() > 1 ? trades : std::vector<CutoffTrade>();
}

}  // namespace memplan
