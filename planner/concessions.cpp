#include "planner/concessions.hpp"

#include <algorithm>
#include <cmath>

#include "model_specs/hardware/overheads.hpp"
#include "planner/edits.hpp"
#include "planner/pins.hpp"
#include "simulator/analysis/speed.hpp"

namespace memplan {
namespace {

bool can_pack(const Scenario& scenario) {
  const bool has_pictures = scenario.media.images.count + scenario.media.frames.count > 0;
  return scenario.data && !scenario.job.packs && scenario.job.is<Supervised>() && !has_pictures;
}

// A row holds the longest sample, and a step about as many samples as before.
Settings packing_for(const Scenario& scenario, const Pins& pins) {
  constexpr Count kGrain = 64;
  constexpr Count kUsualRow = 4096;  // Longer rows gain nothing, and attention costs more on them.
  const Job& job = scenario.job;
  const double tokens = tokens_per_step(scenario) / static_cast<double>(scenario.data_ranks());
  const Count wanted = std::max(scenario.longest_sample() + 1, std::min<Count>(kUsualRow, std::llround(tokens)));
  const Count row = pins.holds(Setting::cutoff) ? job.cutoff : std::min(job.cutoff, round_up(wanted, kGrain));
  Settings settings{.concession = Concession::packing};
  if (row != job.cutoff) settings.cutoff = row;
  if (!pins.holds(Setting::micro_batch)) {
    settings.batch = {1, std::max<Count>(std::llround(tokens / static_cast<double>(row)), 1)};
  }
  return settings;
}

std::optional<Sources> if_admitted(const Sources& job, const Sources& changed, const Scenario& scenario,
                                   const Constraints& constraints) {
  return Pins(constraints.kept, scenario).allow(job, changed) && runs(changed) ? std::optional(changed) : std::nullopt;
}

}  // namespace

std::optional<Sources> conceded(const Sources& job, Allowance allowance, const Constraints& constraints) {
  const Scenario scenario = resolve(job);
  const Job& own = scenario.job;
  const bool is_lora = own.tuning == Tuning::lora;
  const bool steps_with_trainers_adamw =
      is_torch_adamw(own.optimizer) &&
      !(own.deepspeed() && (own.deepspeed()->names_optimizer || own.deepspeed()->optimizer_offload));
  std::optional<Sources> changed;
  if (allowance == Allowance::optimizer && steps_with_trainers_adamw && !is_lora) {
    changed = edited(job, {.concession = Concession::eight_bit_optimizer});
  } else if (allowance == Allowance::lora && !is_lora) {
    changed = edited(job, {.concession = Concession::lora});
  } else if (allowance == Allowance::quantization && scenario.model.quantization.method == Quantization::Method::none) {
    const bool adds_lora = !is_lora && constraints.allows(Allowance::lora);
    changed = edited(adds_lora ? edited(job, {.concession = Concession::lora}) : job,
                     {.concession = Concession::four_bit_weights});
  } else if (allowance == Allowance::packing && can_pack(scenario)) {
    changed = edited(job, packing_for(scenario, Pins(constraints.kept, scenario)));
  }
  return changed ? if_admitted(job, *changed, scenario, constraints) : std::nullopt;
}

std::optional<Sources> without_idle_quantization(const Sources& job, const Constraints& constraints) {
  const Scenario scenario = resolve(job);
  if (!scenario.stacks_experts() || !scenario.model.quantization.is_bitsandbytes()) return std::nullopt;
  return if_admitted(job, edited(job, {.drops_quantization = true}), scenario, constraints);
}

bool is_worth_conceding(const Outline& best, const Outline& conceding) {
  if (conceding.scenario.job.packs == best.scenario.job.packs) return is_a_crawl_beside(best, conceding);
  return conceding.tokens_per_second >= assumed("plan_speedup_for_packing") * best.tokens_per_second;
}

}  // namespace memplan
