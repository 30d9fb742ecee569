// Every layout that divides is timed on a model of one layer a stage, which bounds its step from below. They are then
// taken in that order, each with the least recomputation that fits, until no bound is better than the plans in hand.

#include "planner/layouts.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "model_specs/hardware/overheads.hpp"
#include "planner/edits.hpp"
#include "planner/pins.hpp"
#include "simulator/analysis/speed.hpp"
#include "simulator/analysis/verdict.hpp"
#include "simulator/loops/training.hpp"

namespace memplan {
namespace {

constexpr double kForAnEditToAvoid = 100;

struct Way {
  ParallelLayout layout;
  Count batch = 1;
  double least_seconds = 0;
};

// With the switches that save memory or time, and change nothing that is learned.
Sources on_megatron(const Sources& sources, const Pins& pins, bool offloads) {
  std::vector switches = {Setting::distributed_optimizer, Setting::fused_activation};
  if (sources.model->experts()) switches.insert(switches.end(), {Setting::grouped_experts, Setting::expert_dispatcher});
  if (offloads) switches.push_back(Setting::optimizer_offload);
  std::erase_if(switches, [&](Setting setting) { return pins.holds(setting); });
  return edited(sources, {.megatron_switches = switches});
}

class LayoutSearch {
 public:
  LayoutSearch(const Sources& given, const Constraints& constraints, bool offloads)
      : given_(given),
        scenario_(resolve(given)),
        constraints_(constraints),
        pins_(constraints.kept, scenario_),
        base_(on_megatron(given, pins_, offloads)),
        offloads_(offloads),
        global_batch_(scenario_.job.batch * scenario_.job.accumulation * scenario_.data_ranks()) {}

  std::vector<LaidOut> best(std::size_t wanted) {
    std::multimap<double, std::pair<ParallelLayout, LaidOut>> found;
    if (scenario_.job.megatron()) consider(given_, scenario_.job.megatron()->layout, found);
    std::vector<Way> ways = scenario_.job.resumes ? std::vector<Way>() : all_ways();
    std::ranges::stable_sort(ways, {}, &Way::least_seconds);
    for (const Way& way : ways) {
      const bool is_beaten =
          found.size() >= wanted &&
          std::log(way.least_seconds) >= std::next(found.begin(), static_cast<std::ptrdiff_t>(wanted) - 1)->first;
      if (is_beaten) break;
      for (const bool recomputes : {false, true}) {
        const std::optional<Sources> sources = sources_of(way, recomputes);
        if (sources && consider(*sources, way.layout, found)) break;
      }
    }
    std::vector<LaidOut> plans;
    for (auto& [cost, plan] : found) {
      if (plans.size() < wanted) plans.push_back(std::move(plan.second));
    }
    return plans;
  }

 private:
  // Keeps the best of those that are split alike. Returns whether it fits.
  bool consider(Sources sources, const ParallelLayout& layout,
                std::multimap<double, std::pair<ParallelLayout, LaidOut>>& found) const {
    const auto edits = static_cast<double>(changes_between(given_, sources).size());
    if (edits > 0 && !pins_.holds(Setting::allocator)) expand_segments(sources);
    const Scenario scenario = resolve(sources);
    const Trial trial = try_out(scenario);
    if (!trial.fits) return false;
    const double seconds = simulate_speed(scenario).step_seconds;
    const double cost =
        std::log(seconds) +
        edits * (constraints_.goal == Goal::change ? kForAnEditToAvoid : assumed("plan_cost_of_layout_edit"));
    const auto split = [](const ParallelLayout& of) {
      return std::tuple(of.tensor, of.pipeline, of.context, of.experts);
    };
    const auto alike =
        std::ranges::find(found, split(layout), [&](const auto& entry) { return split(entry.second.first); });
    if (alike != found.end() && alike->first <= cost) return true;
    if (alike != found.end()) found.erase(alike);
    found.emplace(cost, std::pair(layout, LaidOut{sources, seconds, trial.host}));
    return true;
  }

  std::optional<Sources> sources_of(const Way& way, bool recomputes) const {
    Settings settings{.layout = way.layout,
                      .recompute = recomputes ? Recompute::on : Recompute::off,
                      .batch = Settings::Batch{way.batch, accumulation_of(way)}};
    if (scenario_.job.eval_batch > way.batch && !pins_.holds(Setting::eval_batch)) settings.eval_batch = way.batch;
    const Sources sources = edited(base_, settings);
    return keeps_pins(sources) && runs(sources) ? std::optional(sources) : std::nullopt;
  }

  // The accumulation follows from the layout, so a pin on the batch holds only its size.
  bool keeps_pins(const Sources& sources) const {
    return std::ranges::none_of(changes_between(given_, sources), [&](const Change& change) {
      return change.key == scenario_.key_of(Setting::accumulation)
                 ? std::ranges::count(constraints_.kept, change.key) > 0
                 : pins_.holds(change.key);
    });
  }

  // 0 if the global batch cannot be kept.
  Count accumulation_of(const Way& way) const {
    const Count round = way.batch * scenario_.cluster.ranks / way.layout.model_ranks();
    return global_batch_ % round == 0 ? global_batch_ / round : 0;
  }

  // Its layers' time, as if the stages were even and no replica had to be waited for; 0 if it does not run.
  double least_seconds(const Way& way) {
    const ParallelLayout& layout = way.layout;
    const auto [known, is_new] = layer_seconds_.try_emplace({layout.tensor, layout.context, layout.experts, way.batch});
    if (is_new) {
      const std::optional<Sources> plain = sources_of(way, false);
      const std::optional<Sources> sources = plain ? plain : sources_of(way, true);
      if (!sources) {
        layer_seconds_.erase(known);
        return 0;
      }
      known->second = seconds_of_layer(resolve(*sources));
    }
    const double turns = static_cast<double>(accumulation_of(way)) +
                         static_cast<double>(layout.pipeline - 1) / static_cast<double>(layout.chunks);
    return known->second * static_cast<double>(scenario_.model.depth()) / static_cast<double>(layout.pipeline) * turns;
  }

  // On the middle stage of three, whose one layer is the model's last.
  static double seconds_of_layer(Scenario scenario) {
    ModelSpec& model = scenario.model;
    model.layers = std::vector(3, model.layers.back());
    auto& megatron = std::get<Megatron>(scenario.job.parallelism);
    const ParallelLayout own = megatron.layout;
    megatron.layout = {own.tensor, 3, 1, own.context, own.experts, own.expert_tensor, own.splits_sequence};
    megatron.overlaps_gradients = megatron.overlaps_weights = scenario.job.checkpoints = false;
    scenario.job.accumulation = 1;
    const Cluster cluster = scenario.cluster;
    scenario.cluster.ranks = 3 * cluster.ranks;
    scenario.cluster.nodes = 3 * cluster.nodes;
    Workload workload = timed_workload(scenario);
    workload.rank = cluster.ranks;
    StepWork step = {record_training(scenario, workload).step.front()};
    step.front().times = 1;
    step.front().work.hidden_link_bytes = 0;
    scenario.cluster = cluster;
    return estimate_speed(step, scenario).step_seconds;
  }

  // Weights, gradients and the optimizer's state, if they were spread evenly.
  bool states_fit(const ParallelLayout& layout, const ParameterCounts& counts, const AdamState& adam) const {
    const Cluster& cluster = scenario_.cluster;
    const Count holders = std::min(cluster.ranks, layout.tensor * layout.pipeline * layout.experts);
    const auto state = static_cast<Bytes>(adam.device_bytes(DType::bf16) * static_cast<double>(counts.trainable));
    return 2 * (counts.total + counts.trainable) / holders + state / cluster.ranks < cluster.capacity();
  }

  std::vector<Way> all_ways() {
    const Cluster& cluster = scenario_.cluster;
    const ParameterCounts parameters = count_parameters(scenario_);
    Megatron own = scenario_.job.megatron() ? *scenario_.job.megatron() : Megatron();
    if (offloads_) own.adam = {.is_precision_aware = true, .offloaded = 1};
    const auto fewest_tokens = static_cast<Count>(assumed("plan_fewest_tokens_of_rank"));
    std::vector<Way> ways;
    for (ParallelLayout layout :
         dividing_layouts(scenario_.model, cluster.ranks, cluster.ranks_per_node(), own.cuts_experts_by_default)) {
      if (!states_fit(layout, parameters, own.adam)) continue;
      for (layout.context = 1; layout.context == 1 || scenario_.longest_sample() / layout.context >= fewest_tokens;
           layout.context *= 2) {
        for (const Count chunks : {1, 2, 4}) {
          layout.chunks = chunks;
          if (cluster.ranks % layout.model_ranks() != 0) continue;
          for (const Count batch : std::set<Count>{1, 2, 4, scenario_.job.batch}) {
            Way way{layout, batch};
            if (accumulation_of(way) == 0 || misfit_of(layout, scenario_.model, cluster.ranks, accumulation_of(way))) {
              continue;
            }
            way.least_seconds = least_seconds(way);
            if (way.least_seconds > 0) ways.push_back(way);
          }
        }
      }
    }
    return ways;
  }

  const Sources& given_;
  Scenario scenario_;
  const Constraints& constraints_;
  Pins pins_;
  Sources base_;
  bool offloads_;
  Count global_batch_;
  std::map<std::array<Count, 4>, double> layer_seconds_;
};

}  // namespace

bool may_use_megatron(const Sources& sources, const Constraints& constraints) {
  return sources.trainer->uses_megatron(sources) ||
         (constraints.allows(Allowance::megatron) && !constraints.needs_deepspeed);
}

std::vector<LaidOut> best_layouts(const Sources& sources, const Constraints& constraints, std::size_t wanted) {
  std::vector<LaidOut> found = LayoutSearch(sources, constraints, false).best(wanted);
  if (!found.empty()) return found;
  // The host's Adam is slow, so it is the last resort.
  const Scenario scenario = resolve(sources);
  const Megatron* megatron = scenario.job.megatron();
  const bool may_offload = megatron != nullptr && megatron->offers_offload && megatron->adam.offloaded != 1 &&
                           scenario.job.tuning == Tuning::full &&
                           !Pins(constraints.kept, scenario).holds(Setting::optimizer_offload);
  return may_offload ? LayoutSearch(sources, constraints, true).best(wanted) : found;
}

Sources with_dividing_layout(const Sources& sources) {
  return !sources.trainer->uses_megatron(sources) || runs(sources) ? sources
                                                                   : edited(sources, {.layout = ParallelLayout()});
}

}  // namespace memplan
