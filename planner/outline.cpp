#include "planner/outline.hpp"

#include "model_specs/hardware/overheads.hpp"
#include "planner/edits.hpp"
#include "simulator/analysis/speed.hpp"

namespace memplan {

Attempt::Attempt(const Sources& base, const Constraints& constraints, bool may_need_expansion,
                 const Search::Filter& admits)
    : base(base), choices(base, constraints), search(choices, may_need_expansion), found(search.best(admits)) {}

std::optional<Outline> Attempt::outline() const {
  if (!found) return std::nullopt;
  const std::optional<Sources> sources = choices.sources_of(found->candidate);
  if (!sources) return std::nullopt;
  const Sources expanded = choices.expanded(*sources);
  const Scenario scenario = resolve(expanded);
  return Outline{expanded, scenario, tokens_per_step(scenario) / found->step_seconds, found->host};
}

bool offloads(const Job& job) {
  const Sharding sharding = sharding_of(job);
  return sharding.offloads_optimizer || sharding.offloads_parameters;
}

bool is_a_crawl_beside(const Outline& outline, const Outline& other) {
  return offloads(outline.scenario.job) &&
         other.tokens_per_second >= assumed("plan_speedup_over_offload") * outline.tokens_per_second;
}

}  // namespace memplan
