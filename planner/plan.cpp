#include "planner/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <memory>
#include <nlohmann/json.hpp>

#include "planner/concessions.hpp"
#include "planner/edits.hpp"
#include "planner/explain.hpp"
#include "planner/layouts.hpp"
#include "planner/megatron_plans.hpp"
#include "planner/mending.hpp"
#include "planner/outline.hpp"
#include "planner/reach.hpp"
#include "planner/search.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

// A job that needs no change gets expandable segments only where it is at risk without them.
Plan finish(const Sources& given, const Sources& chosen, const Sources& expanded, const CheckOptions& options) {
  if (changes_between(given, chosen).empty()) {
    Plan plan = describe_plan(given, chosen, options);
    const bool is_at_risk = std::ranges::count(plan.report.scenario.warnings, "fragmentation_risk", &Warning::id) > 0;
    if (plan.report.verdict == Verdict::fits && (!is_at_risk || chosen.environment == expanded.environment)) {
      return plan;
    }
  }
  return describe_plan(given, expanded, options);
}

// Of candidates that the search has found to fit.
std::vector<Plan> checked(const Sources& given, const Choices& choices, const std::vector<Candidate>& candidates,
                          const CheckOptions& options = {}) {
  std::vector<Plan> plans(candidates.size());
  std::vector<Task> checks;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (const std::optional<Sources> chosen = choices.sources_of(candidates[i])) {
      checks.emplace_back(
          [&, i, sources = *chosen] { plans[i] = finish(given, sources, choices.expanded(sources), options); });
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

using Attempts = std::vector<std::unique_ptr<Attempt>>;

// Where memory sets the length, few kernels but the lightest reach it, and each takes a whole simulation to rule out.
enum class KernelsTried { all, lightest };

// At the longest cutoff, above `floor` and up to `limit`, at which some settings fit; null if there is none.
std::unique_ptr<Attempt> longest_attempt(const Sources& base, const Constraints& constraints, Count floor, Count limit,
                                         bool may_need_expansion, KernelsTried kernels = KernelsTried::all) {
  const Choices choices(base, constraints);
  const Longest longest = longest_cutoff(choices, floor, limit, may_need_expansion);

  const Search::Filter admits = [&](const Candidate& candidate) {
    return kernels == KernelsTried::all || longest.cutoff == limit ||
           (candidate.recompute == recompute_of(longest.job) && candidate.attention == longest.job.attention &&
            candidate.uses_liger == longest.job.uses_liger);
  };
  for (Count cutoff = longest.cutoff; cutoff > floor; cutoff = round_cutoff(cutoff - 1)) {
    Sources resized = cutoff == choices.job().cutoff ? base : edited(base, {.cutoff = cutoff});
    resized.tokens.reset();
    auto attempt = std::make_unique<Attempt>(resized, constraints, may_need_expansion, admits);
    if (attempt->found) return attempt;
  }
  return nullptr;
}

std::optional<Plan> plan_of(const Sources& given, const Attempt& attempt, const CheckOptions& options) {
  if (!attempt.found) return std::nullopt;
  const Plan plan = checked(given, attempt.choices, {attempt.found->candidate}, options).front();
  return plan.report.verdict == Verdict::fits ? std::optional(plan) : std::nullopt;
}

class Planner {
 public:
  Planner(const Sources& sources, const Scenario& scenario, const Constraints& constraints)
      : given_(launchable(sources, scenario.job)),
        scenario_(scenario),
        constraints_(constraints),
        pins_(constraints.kept, scenario),
        alike_(on_own_or_working_versions()) {
    if (const std::optional<Sources> base = without_idle_quantization(alike_.front(), constraints)) {
      alike_.push_back(*base);
    }
    for (const Allowance allowance : kConcessions) {
      const std::optional<Sources> base =
          constraints.allows(allowance) ? conceded(alike_.front(), allowance, constraints) : std::nullopt;
      if (base) conceding_.push_back(*base);
    }
  }

  Planning run() {
    Planning planning{.given = scenario_};
    const bool is_for_length = constraints_.goal == Goal::length;
    if (is_for_length) {
      for (const Sources& base : all_bases()) add_longest(base, scenario_.longest_useful(), true);
    } else {
      search_at_full_length();
    }
    std::vector<Task> tasks = {[&] {
      if (attempts_.empty()) shorten();
      run_all({[&] { planning.plans = plans(); }, [&] { planning.cutoffs = trades(); }});
      if (attempts_.empty()) {
        planning.nearest = nearest_miss(Choices(leanest_base(), constraints_), !pins_.holds(Setting::cutoff));
      }
    }};
    if (!is_for_length) {
      tasks.emplace_back([&] { planning.prospects = prospects_of(alike_.front(), constraints_, best_alike_); });
    }
    if (!keeps_training() && !(scenario_.job.resumes && scenario_.job.deepspeed())) {
      tasks.emplace_back(
          [&] { planning.fewest_devices = fewest_devices(alike_.front(), constraints_, scenario_.cluster.ranks + 1); });
    }
    run_all(tasks);
    return planning;
  }

 private:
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

  std::vector<Sources> all_bases() const {
    std::vector<Sources> bases = alike_;
    bases.insert(bases.end(), conceding_.begin(), conceding_.end());
    return bases;
  }

  const Sources& leanest_base() const {
    const auto last = std::find_if(conceding_.rbegin(), conceding_.rend(),
                                   [&](const Sources& base) { return base.data == given_.data; });
    return last == conceding_.rend() ? alike_.front() : *last;
  }

  bool keeps_training() const {
    if (constraints_.goal != Goal::length) return best_alike_.has_value();
    return longest_alike_ >= scenario_.job.cutoff;
  }

  void add_attempts(const std::vector<Sources>& bases) {
    Attempts tried(bases.size());
    run_each(bases.size(), [&](std::size_t i) { tried[i] = std::make_unique<Attempt>(bases[i], constraints_); });
    for (std::unique_ptr<Attempt>& attempt : tried) {
      if (attempt->found) attempts_.push_back(std::move(attempt));
    }
  }

  void search_at_full_length() {
    add_attempts(alike_);
    for (const Sources& other :
         attempts_.empty() ? on_leaner_versions(alike_.front(), pins_) : std::vector<Sources>()) {
      if (attempts_.empty()) add_attempts({other});
    }
    if (!attempts_.empty()) best_alike_ = attempts_.front()->outline();
    const auto that_train_alike = std::ssize(attempts_);
    add_attempts(conceding_);
    if (attempts_.empty() || constraints_.goal != Goal::speed) return;
    const std::optional<Outline> first = attempts_.front()->outline();
    const auto leader = std::find_if(attempts_.begin() + that_train_alike, attempts_.end(), [&](const auto& attempt) {
      const std::optional<Outline> outline = attempt->outline();
      return first && outline && is_worth_conceding(*first, *outline);
    });
    if (leader != attempts_.end()) std::rotate(attempts_.begin(), leader, leader + 1);
  }

  void shorten() {
    for (const Sources& base : all_bases()) {
      if (!attempts_.empty() || pins_.holds(Setting::cutoff)) break;
      // The first holds however its config is launched, and the second reaches further with expandable segments.
      for (const bool may_need_expansion : {false, true}) {
        add_longest(base, round_cutoff(scenario_.job.cutoff - 1), may_need_expansion);
      }
    }
  }

  // Only if that is longer than the plans so far.
  void add_longest(const Sources& base, Count limit, bool may_need_expansion) {
    const Count longest = attempts_.empty() ? 0 : attempts_.back()->choices.job().cutoff;
    std::unique_ptr<Attempt> attempt = longest_attempt(base, constraints_, longest, limit, may_need_expansion);
    if (!attempt) return;
    const bool trains_alike = std::ranges::all_of(
        changes_between(given_, base), [](const Change& change) { return change.key.starts_with("stack."); });
    if (trains_alike) longest_alike_ = attempt->choices.job().cutoff;
    attempts_.push_back(std::move(attempt));
  }

  // The first attempt also gets its alternatives, and the effects of its changes.
  std::vector<Plan> plans() {
    if (attempts_.empty()) return {};
    std::vector<std::optional<Plan>> best(attempts_.size());
    std::vector<Plan> alternatives;
    std::vector<Effect> effects;
    Attempt& first = *attempts_.front();
    const Candidate chosen = first.found.value_or(Found()).candidate;
    run_all(
        {[&] { alternatives = checked(given_, first.choices, alternatives_to(chosen, first.choices, first.search)); },
         [&] {
           run_each(best.size(), [&](std::size_t i) { best[i] = plan_of(given_, *attempts_[i], {}); });
           effects = effects_of(given_, first.choices, chosen);
         }});
    std::erase_if(alternatives, [](const Plan& plan) { return plan.report.verdict != Verdict::fits; });
    std::vector<Plan> all;
    for (std::optional<Plan>& plan : best) {
      const bool is_first = &plan == &best.front();
      if (plan && is_first) plan->effects = effects;
      if (plan) all.push_back(std::move(*plan));
      if (is_first) all.insert(all.end(), alternatives.begin(), alternatives.end());
    }
    return all;
  }

  std::vector<CutoffTrade> trades() const {
    if (attempts_.empty() || constraints_.goal != Goal::speed) return {};
    const Attempt& first = *attempts_.front();
    const std::optional<Outline> best = first.outline();
    if (!best || best->scenario.job.packs) return {};
    const bool is_cut = first.choices.job().cutoff != scenario_.job.cutoff;
    return cutoff_trades(is_cut ? edited(first.base, {.cutoff = scenario_.job.cutoff}) : first.base, constraints_,
                         *best);
  }

  Sources given_;
  const Scenario& scenario_;
  const Constraints& constraints_;
  Pins pins_;
  std::vector<Sources> alike_;      // that need no `--allow`
  std::vector<Sources> conceding_;  // from the least change in what is learned to the most
  Attempts attempts_;               // that have found a plan, the best first
  std::optional<Outline> best_alike_;
  Count longest_alike_ = 0;
};

}  // namespace

Scenario resolve_for_planning(const Sources& sources, const Constraints& constraints) {
  Scenario scenario = resolve(sources);
  if (scenario.job.is<Chat>()) {
    throw InputError(scenario.config + ": a job that trains nothing has nothing to plan; `memplan check` judges it");
  }
  for (const std::string& key : constraints.kept) sources.trainer->check_kept(key, sources);
  const Pins pins(constraints.kept, scenario);
  if (constraints.goal == Goal::length && pins.holds(Setting::cutoff)) {
    throw InputError(
        fmt::format("--goal length: {} is pinned, by --keep or by resuming a packed run; choose another goal",
                    scenario.key_of(Setting::cutoff)));
  }
  if (constraints.allows(Allowance::megatron) && scenario.key_of(Setting::megatron).empty()) {
    throw InputError(fmt::format("--allow megatron: {} has no such back end; leave it out", sources.trainer->name()));
  }
  if (constraints.allows(Allowance::packing) && !scenario.data && !scenario.job.packs) {
    throw InputError("--allow packing: needs --lengths, since what it gains depends on how short the samples are");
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
  if (!leads) return planning;
  return {.given = scenario, .plans = std::move(planning.plans)};
}

std::optional<Plan> longest_plan(const Sources& given, const Constraints& constraints) {
  const Scenario scenario = resolve(given);
  const std::unique_ptr<Attempt> attempt =
      longest_attempt(given, constraints, 0, scenario.longest_useful(), true, KernelsTried::lightest);
  return attempt ? plan_of(given, *attempt, {.is_brief = true}) : std::nullopt;
}

std::optional<Plan> best_plan(const Sources& given, const Sources& base, const Constraints& constraints) {
  const Job job = resolve(base).job;
  std::optional<Plan> best;
  if (!job.megatron()) {
    best = plan_of(launchable(given, job), Attempt(launchable(base, job), constraints), {.is_brief = true});
  }
  if (!may_use_megatron(base, constraints)) return best;
  for (Plan& plan : megatron_plans(launchable(given, job), launchable(base, job), constraints, 1)) {
    if (!best || is_better(plan, *best, constraints)) best = std::move(plan);
  }
  return best;
}

}  // namespace memplan
