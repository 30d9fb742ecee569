#include "simulator/analysis/estimate.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "simulator/analysis/shallow.hpp"
#include "simulator/analysis/speed.hpp"
#include "simulator/graph/lifetime_graph.hpp"
#include "simulator/loops/training.hpp"
#include "support/run_all.hpp"

// Work and model states grow in step with the layers. The peak of the activations is the largest of several sums that
// do, so carrying it on never overshoots. Whatever else is alive at that peak is taken not to grow at all.
namespace memplan {
namespace {

constexpr std::array kWorkKinds = {
    &Work::launches,        &Work::module_hooks,        &Work::parameter_hooks,  &Work::shard_views,
    &Work::dequantizations, &Work::dequantized_weights, &Work::memory_bytes,     &Work::cached_bytes,
    &Work::matmul_flops,    &Work::fp32_matmul_flops,   &Work::attention_flops,  &Work::collectives,
    &Work::link_bytes,      &Work::hidden_link_bytes,   &Work::node_link_bytes,  &Work::pinned_bytes,
    &Work::pageable_bytes,  &Work::nvme_bytes,          &Work::host_update_bytes};
static_assert(sizeof(Work) == kWorkKinds.size() * sizeof(double));

struct Moment {
  Bytes activations = 0;
  Bytes others = 0;
};

struct Sample {
  StepWork step;
  Bytes states = 0;  // between steps
  Bytes host = 0;    // likewise
  Moment training;
  Moment eval;
  Count trainable_parameters = 0;
  Bytes weights = 0;
  Bytes after_forward = 0;  // of the activations
  Bytes held = 0;
};

Sample sample(const Scenario& scenario) {
  const Recording recording = record_training(scenario, timed_workload(scenario));
  Sample found{.step = recording.step, .trainable_parameters = recording.parameters.trainable};
  const bool can_hold = scenario.job.deepspeed() && scenario.job.tuning == Tuning::lora;
  LifetimeGraph(recording).for_each_cut([&](const LiveCut& cut) {
    const auto sum = [&](auto... roles) { return (cut.by_role[static_cast<std::size_t>(roles)] + ...); };
    if (cut.event.kind == Event::Kind::step_end) {
      found.states = sum(Role::weights, Role::optimizer, Role::gradients, Role::communication);
      found.host = cut.host;
      found.weights = sum(Role::weights);
    }
    const bool is_settled = found.states > 0;  // the optimizer has made its state
    if (!is_settled || !cut.allocates_on_device()) return;
    const Bytes activations = sum(Role::checkpoints, Role::activations, Role::logits, Role::workspace);
    if (cut.phase == Phase::forward) found.after_forward = activations;
    if (cut.phase == Phase::backward && can_hold) found.held = sum(Role::gathered_weights);
    const Moment now{activations, cut.device - activations};
    Moment& peak = cut.phase == Phase::eval ? found.eval : found.training;
    if (std::pair(now.activations, now.others) > std::pair(peak.activations, peak.others)) peak = now;
  });
  return found;
}

Estimate carried_on(const Sample& shallow, const Sample& deeper, Count times, const Scenario& scenario) {
  const auto grown = [&](Count first, Count second) { return second + times * std::max<Count>(second - first, 0); };
  StepWork step = deeper.step;
  for (std::size_t pass = 0; pass < step.size(); ++pass) {
    for (const auto kind : kWorkKinds) {
      double& amount = step[pass].work.*kind;
      amount += static_cast<double>(times) * std::max(amount - shallow.step[pass].work.*kind, 0.0);
    }
  }
  const Bytes states = grown(shallow.states, deeper.states);
  const Bytes added_states = states - deeper.states;
  // A peak may also rise once from one depth to the next, but only what the forward pass keeps rises with each layer.
  const Bytes growth = std::min(deeper.training.activations - shallow.training.activations,
                                deeper.after_forward - shallow.after_forward);
  const Bytes activations = deeper.training.activations + times * std::max<Bytes>(growth, 0);
  const Bytes held = grown(shallow.held, deeper.held);
  const Bytes eval = grown(shallow.eval.activations, deeper.eval.activations);
  return {
      .step_seconds = step_seconds(step, scenario.cluster, speed_fit().constants),
      .resident = states,
      .training_peak = std::max(activations + deeper.training.others + added_states, held),
      .eval_peak = eval == 0 ? 0 : eval + deeper.eval.others + added_states,
      .host = (grown(shallow.host, deeper.host) + scenario.cluster.host_overhead) * scenario.cluster.ranks_per_node(),
      .trainable_parameters = grown(shallow.trainable_parameters, deeper.trainable_parameters),
      .weights = grown(shallow.weights, deeper.weights),
      .held = held,
      .activations = activations,
      .parts = step_parts(step, scenario.cluster, speed_fit().constants)};
}

}  // namespace

Estimate estimate(const Scenario& scenario) {
  const std::optional<ShallowPair> pair = shallow_pair(scenario);
  if (!pair) {
    const Sample whole = sample(scenario);
    return carried_on(whole, whole, 0, scenario);
  }
  constexpr Count kLayersWorthAThread = 4;
  const AllowThreads threads(pair->shallow.model.depth() < kLayersWorthAThread ? 1 : thread_count());
  Sample shallow;
  Sample deeper;
  run_all({[&] { deeper = sample(pair->deeper); }, [&] { shallow = sample(pair->shallow); }});
  return carried_on(shallow, deeper, pair->times, scenario);
}

}  // namespace memplan
