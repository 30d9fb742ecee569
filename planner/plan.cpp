#include "planner/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

#include "planner/edits.hpp"
#include "planner/explain.hpp"
#include "planner/layouts.hpp"
#include "planner/megatron_plans.hpp"
#include "planner/mending.hpp"
#include "planner/reach.hpp"
#include "planner/search.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

bool admits_all(const Candidate& /*candidate*/) { return true; }

// A job that needs no change gets expandable segments only where it is at risk without them.
Plan finish(const Sources& given, const Sources& chosen, const Sources& expanded) {
  if (changes_between(given, chosen).empty()) {
    Plan plan = describe_plan(given, chosen);
    const bool is_at_risk = std::ranges::count(plan.report.scenario.warnings, "fragmentation_risk", &Warning::id) > 0;
    if (plan.report.verdict == Verdict::fits && (!is_at_risk || chosen.environment == expanded.environment)) {
      return plan;
    }
  }
  return describe_plan(given, expanded);
}

// Of candidates that the search has found to fit.
std::vector<Plan> checked(const Sources& given, const Choices& choices, const std::vector<Candidate>& candidates) {
  std::vector<Plan> plans(candidates.size());
  std::vector<Task> checks;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (const std::optional<Sources> chosen = choices.sources_of(candidates[i])) {
      checks.emplace_back([&, i, sources = *chosen] { plans[i] = finish(given, sources, choices.expanded(sources)); });
    }
  }
  run_all(checks);
  return plans;
}

// The best one without new kernels, and the best one that is sharded otherwise. The cheaper comes first.
std::vector<Candidate> alternatives_to(const Candidate& best, const Choices& choices, Search& search) {
  const Search::Filter has_own_kernels = [&](const Candidate& other) {
    return other.uses_liger == choices.own().uses_liger &&
           (other.attention == choices.own().attention || other.attention == Attention::sdpa);
  };
  const Search::Filter is_sharded_otherwise = [&](const Candidate& other) { return other.sharding != best.sharding; };
  std::vector<Found> others;
  for (const Search::Filter& filter : {has_own_kernels, is_sharded_otherwise}) {
    const std::optional<Found> other = search.best(filter);
    if (other && other->candidate != best && std::ranges::count(others, other->candidate, &Found::candidate) == 0) {
      others.push_back(*other);
    }
  }
  std::ranges::stable_sort(others, {}, &Found::cost);
  std::vector<Candidate> candidates(others.size());
  std::ranges::transform(others, candidates.begin(), &Found::candidate);
  return candidates;
}

class Planner {
 public:
  Planner(const Sources& sources, const Scenario& scenario, const Constraints& constraints)
      : given_(launchable(sources, scenario.job)),
        scenario_(scenario),
        constraints_(constraints),
        pins_(constraints.kept, scenario) {}

  Planning run() {
    Planning planning{.given = scenario_};
    std::vector<Sources> bases = on_own_or_working_versions();
    const std::size_t that_train_alike = bases.size();
    std::ranges::copy(concessions_of(bases.front()), std::back_inserter(bases));
    const bool may_move_cutoff = !pins_.holds(Setting::cutoff);
    for (std::size_t i = 0; i < bases.size(); ++i) {
      if (constraints_.goal == Goal::length) {
        add_longest(bases[i], longest_useful(), true);
        continue;
      }
      add_plans(bases[i], true);
      if (i + 1 != that_train_alike || !plans_.empty()) continue;
      for (const Sources& other : on_leaner_versions(bases.front(), pins_)) {
        if (plans_.empty()) add_plans(other, true);
      }
    }

    std::vector<Task> tasks = {[&] {
      for (const Sources& base : bases) {
        if (!plans_.empty() || !may_move_cutoff) break;
        // The first holds however its config is launched, and the second reaches further with expandable segments.
        for (const bool may_need_expansion : {false, true}) {
          add_longest(base, round_cutoff(scenario_.job.cutoff - 1), may_need_expansion);
        }
      }
      if (plans_.empty()) {
        planning.nearest = nearest_miss(
            Choices(bases.size() > that_train_alike ? bases.back() : bases.front(), constraints_), may_move_cutoff);
      }
    }};
    if (!keeps_training_ && !(scenario_.job.resumes && scenario_.job.deepspeed())) {
      tasks.emplace_back(
          [&] { planning.fewest_devices = fewest_devices(bases.front(), constraints_, scenario_.cluster.ranks + 1); });
    }
    run_all(tasks);
    planning.plans = std::move(plans_);
    std::erase_if(planning.plans, [](const Plan& plan) { return plan.report.verdict != Verdict::fits; });
    return planning;
  }

 private:
  Count longest_useful() const {
    return std::max(scenario_.job.cutoff, std::min(scenario_.model.context_length, scenario_.longest_supported()));
  }

  // A version that the user does not have yet costs nothing to choose, so it comes before a change of the job.
  std::vector<Sources> on_own_or_working_versions() const {
    const std::optional<Sources> working = on_working_versions(given_, pins_);
    if (!working) return {given_};
    const bool replaces_known = std::ranges::any_of(given_.stack.known, [&](const std::string& library) {
      return given_.stack.versions.contains(library) &&
             given_.stack.versions.at(library) != working->stack.versions.at(library);
    });
    if (replaces_known && !Choices(given_, constraints_).floors().empty()) return {given_, *working};
    return {*working, given_};
  }

  // From the least change in what is learned to the most.
  std::vector<Sources> concessions_of(const Sources& given) const {
    const Job& job = scenario_.job;
    std::vector<Sources> bases;
    const auto concede = [&](const Sources& from, Concession concession) {
      const Sources base = edited(from, {.concession = concession});
      if (pins_.allow(given, base) && runs(base)) bases.push_back(base);
    };
    const bool is_lora = job.tuning == Tuning::lora;
    const bool steps_with_trainers_adamw =
        is_torch_adamw(job.optimizer) &&
        !(job.deepspeed() && (job.deepspeed()->names_optimizer || job.deepspeed()->optimizer_offload));
    if (constraints_.allows_8bit_optimizer && steps_with_trainers_adamw && !is_lora) {
      concede(given, Concession::eight_bit_optimizer);
    }
    if (constraints_.allows_lora && !is_lora) concede(given, Concession::lora);
    if (constraints_.allows_quantization && scenario_.model.quantization.method == Quantization::Method::none) {
      concede(bases.empty() ? given : bases.back(), Concession::four_bit_weights);
    }
    return bases;
  }

  // Only if that is longer than the plans so far.
  void add_longest(const Sources& base, Count limit, bool may_need_expansion) {
    Count cutoff = longest_cutoff(Choices(base, constraints_), limit, may_need_expansion);
    for (; cutoff > longest_planned_; cutoff = round_cutoff(cutoff - 1)) {
      Sources resized = cutoff == scenario_.job.cutoff ? base : edited(base, {.cutoff = cutoff});
      resized.tokens.reset();
      if (add_plans(resized, may_need_expansion)) longest_planned_ = cutoff;
    }
  }

  // The first base to have a plan also gets its alternatives, and the effects of its changes.
  bool add_plans(const Sources& base, bool may_need_expansion) {
    const Choices choices(base, constraints_);
    Search search(choices, may_need_expansion);
    const std::optional<Found> found = search.best(admits_all);
    if (!found) return false;
    const Candidate& best = found->candidate;
    if (!plans_.empty()) {
      std::ranges::move(checked(given_, choices, {best}), std::back_inserter(plans_));
      return true;
    }
    keeps_training_ = choices.job().cutoff >= scenario_.job.cutoff &&
                      std::ranges::all_of(changes_between(given_, base), [&](const Change& change) {
                        return change.key == scenario_.key_of(Setting::cutoff) || change.key.starts_with("stack.");
                      });
    std::vector<Plan> others;
    std::vector<Effect> effects;
    const auto explain = [&] {
      const std::vector<Candidate> alternatives = alternatives_to(best, choices, search);
      run_all({[&] { effects = effects_of(given_, choices, best); },
               [&] { others = checked(given_, choices, alternatives); }});
    };
    run_all({explain, [&] { plans_ = checked(given_, choices, {best}); }});
    plans_.front().effects = effects;
    std::ranges::move(others, std::back_inserter(plans_));
    return true;
  }

  Sources given_;
  const Scenario& scenario_;
  const Constraints& constraints_;
  Pins pins_;
  std::vector<Plan> plans_;
  Count longest_planned_ = 0;
  bool keeps_training_ = false;
};

}  // namespace

Scenario resolve_for_planning(const Sources& sources, const Constraints& constraints) {
  Scenario scenario = resolve(sources);
  if (scenario.job.is<Chat>()) {
    throw InputError(fmt::format("{}: {}: a chat has nothing to plan; `memplan check` gives its longest conversation",
                                 scenario.config, scenario.key_of(Setting::chat)));
  }
  for (const std::string& key : constraints.kept) sources.trainer->check_kept(key, sources);
  const Pins pins(constraints.kept, scenario);
  if (constraints.goal == Goal::length && pins.holds(Setting::cutoff)) {
    throw InputError(
        fmt::format("--goal length: {} is pinned, by --keep or by resuming a packed run; choose another goal",
                    scenario.key_of(Setting::cutoff)));
  }
  if (constraints.allows_megatron && scenario.key_of(Setting::megatron).empty()) {
    throw InputError(fmt::format("--allow megatron: {} has no such back end; leave it out", sources.trainer->name()));
  }
  if (constraints.needs_deepspeed && (scenario.job.fsdp() || scenario.job.megatron())) {
    throw InputError("--print deepspeed: the job uses another back end; --out writes its files");
  }
  if (constraints.needs_deepspeed && !sources.deepspeed && pins.holds(Setting::deepspeed)) {
    throw InputError("--print deepspeed: the job has no DeepSpeed config, and --keep or its checkpoint rules one out");
  }
  return scenario;
}

Planning plan(const Sources& sources, const Constraints& constraints) {
  const Scenario scenario = resolve_for_planning(sources, constraints);
  if (scenario.job.megatron()) return plan_on_megatron(sources, scenario, constraints);
  Planning planning = Planner(sources, scenario, constraints).run();
  const std::vector<Plan> others = may_use_megatron(sources, constraints)
                                       ? plan_on_megatron(sources, scenario, constraints).plans
                                       : std::vector<Plan>();
  if (others.empty()) return planning;
  const bool leads = planning.plans.empty() || is_better(others.front(), planning.plans.front(), constraints);
  planning.plans.insert(leads ? planning.plans.begin() : planning.plans.end(), others.front());
  planning.nearest.reset();
  if (leads) planning.fewest_devices.reset();
  return planning;
}

std::optional<Plan> best_plan(const Sources& given, const Sources& base, const Constraints& constraints) {
  const Job job = resolve(base).job;
  std::optional<Plan> best;
  if (!job.megatron()) {
    const Choices choices(launchable(base, job), constraints);
    const std::optional<Found> found = Search(choices, true).best(admits_all);
    if (const std::optional<Sources> chosen = found ? choices.sources_of(found->candidate) : std::nullopt) {
      best = finish(launchable(given, job), *chosen, choices.expanded(*chosen));
    }
    if (best && best->report.verdict != Verdict::fits) best.reset();
  }
  if (!may_use_megatron(base, constraints)) return best;
  for (Plan& plan : megatron_plans(launchable(given, job), launchable(base, job), constraints, 1)) {
    if (!best || is_better(plan, *best, constraints)) best = std::move(plan);
  }
  return best;
}

}  // namespace memplan
