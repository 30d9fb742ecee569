#include "planner/explore.hpp"

#include <algorithm>
#include <array>
#include <tuple>

#include "planner/edits.hpp"
#include "planner/mending.hpp"
#include "planner/pins.hpp"
#include "planner/reach.hpp"
#include "simulator/analysis/check.hpp"
#include "simulator/analysis/known_failures.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

constexpr std::array kMethods = {TuningMethod::full, TuningMethod::lora, TuningMethod::qlora};

// QLoRA saves little on stacked experts, so it takes a release that has them as linear layers, if the user has named
// or installed none.
Sources on_best_versions(const Sources& starter, const Scenario& scenario) {
  const bool misses_experts = scenario.stacks_experts() && scenario.model.quantization.is_bitsandbytes();
  if (misses_experts && !starter.stack.known.contains("transformers")) {
    for (const Versions& versions : starter.trainer->other_versions(starter)) {
      const Sources other = edited(starter, {.versions = versions});
      if (mended(other, Pins({}, scenario)) && !resolve(other).stacks_experts()) return other;
    }
  }
  return on_working_versions(starter, Pins({}, scenario)).value_or(starter);
}

// Linear attention is several times slower in plain PyTorch, and needs more memory.
Sources with_linear_attention_kernels(const Sources& starter, const Scenario& scenario) {
  if (!lacks_linear_attention_kernels(scenario)) return starter;
  return edited(starter, {.versions = {{"flash-linear-attention", "0.5.0"}}});
}

std::string obstacle_to(const Scenario& scenario) {
  for (const Hazard& hazard : hazards_of(scenario)) {
    if (hazard.severity == Severity::crash) return hazard.message;
  }
  return "it does not fit, even with short samples and offload to the host";
}

Reach reach_of(TuningMethod method, const Sources& starter) try {
  const Scenario scenario = resolve(starter);
  if (method != TuningMethod::qlora && scenario.model.quantization.packs()) {
    return {.method = method, .obstacle = "this model's weights are quantized already"};
  }
  const Sources base =
      launchable(with_linear_attention_kernels(on_best_versions(starter, scenario), scenario), scenario.job);
  Reach reach{method, starter, longest_plan(base, {})};
  if (!reach.longest) {
    reach.obstacle = obstacle_to(resolve(base));
    reach.fewest_devices = fewest_devices(base, {}, scenario.cluster.ranks + 1, Counts::usual);
    return reach;
  }
  reach.longest->changes = changes_between(starter, reach.longest->sources);
  const Count cutoff = std::min(scenario.job.cutoff, reach.max_tokens());
  reach.starter = Attempt(edited(base, {.cutoff = cutoff}), {}).outline();
  return reach;
} catch (const InputError& error) {
  return {.method = method, .obstacle = error.what()};
}

}  // namespace

const Reach* Exploration::suggested() const {
  const auto merit = [&](const Reach& reach) {
    if (!reach.starter) return std::tuple(Count{0}, false, false, 0.0);
    const Job& job = reach.starter->scenario.job;
    const bool is_light = reach.method != TuningMethod::full && !offloads(job);
    return std::tuple(job.cutoff, is_light, is_light && reach.method == TuningMethod::lora,
                      reach.starter->tokens_per_second);
  };
  const auto best = std::ranges::max_element(methods, {}, merit);
  return best->starter ? &*best : nullptr;
}

Exploration explore(const std::function<Sources(TuningMethod)>& starter_of) {
  std::vector<Sources> starters;
  starters.reserve(kMethods.size());
  for (const TuningMethod method : kMethods) starters.push_back(starter_of(method));
  // A model that no method runs on is bad input.
  const auto running = std::find_if(starters.begin() + 1, starters.end(), runs);
  Exploration found{resolve_for_planning(running == starters.end() ? starters[1] : *running, {}),
                    std::vector<Reach>(kMethods.size())};
  std::vector<Task> tasks;
  for (std::size_t i = 0; i < kMethods.size(); ++i) {
    tasks.emplace_back([&, i] { found.methods[i] = reach_of(kMethods[i], starters[i]); });
  }
  run_all(tasks);
  return found;
}

}  // namespace memplan
