#include "simulator/analysis/shallow.hpp"

#include <cstdlib>
#include <span>
#include <string>

#include "simulator/allocator/device_need.hpp"
#include "simulator/allocator/host_replay.hpp"
#include "simulator/loops/training.hpp"

namespace memplan {
namespace {

bool mix_alike(std::span<const LayerSpec> a, std::span<const LayerSpec> b) {
  return std::ranges::equal(a, b, {}, &LayerSpec::mixer_kind, &LayerSpec::mixer_kind);
}

Count period_of(const ModelSpec& model) {
  const std::span layers(model.layers);
  std::size_t period = 1;
  while (period < layers.size() && !mix_alike(layers.subspan(period), layers.first(layers.size() - period))) ++period;
  return static_cast<Count>(period);
}

// ZeRO-3 treats the last layers apart: it keeps them gathered for backward, and has nothing to prefetch after them.
Count layers_kept_gathered(const ModelSpec& model, const Job& job) {
  if (!job.deepspeed() || job.deepspeed()->stage < 3) return 0;
  const Count dense = model.mlp() != nullptr ? model.mlp()->width : model.hidden_size;
  const Count width = model.experts() ? model.experts()->count * model.experts()->width : dense;
  const Count layer = 3 * model.hidden_size * width / (model.quantization.packs() ? 4 : 1);
  return ceil_div(std::max(job.deepspeed()->max_reuse_distance / 2, job.deepspeed()->prefetch_bucket), layer);
}

// The layers that are not like all the later ones.
Count irregular_layers(const ModelSpec& model, const Job& job) {
  const Count deepstack = model.vision ? std::ssize(model.vision->deepstack_blocks) : 0;
  Count dense = model.depth();  // up to the last layer without experts
  while (dense > 0 && model.layers[dense - 1].experts() != nullptr) --dense;
  const Count first = std::max({Count{1}, deepstack, model.experts() ? dense + 1 : 0});
  return first + std::abs(job.freeze.layers) + layers_kept_gathered(model, job);
}

bool names_a_layer(const Job& job, const ModelSpec& model) {
  const auto has_number = [](const std::string& name) {
    return name.find('.') != std::string::npos && name.find_first_of("0123456789") != std::string::npos;
  };
  return std::ranges::any_of(job.lora.targets, has_number) || has_number(job.lora.pattern) ||
         std::ranges::any_of(model.quantization.spared, has_number) ||
         std::ranges::any_of(job.choices, has_number, &NamedChoice::pattern);
}

Scenario with_layers(Scenario scenario, Count layers) {
  for (ModelSpec* model : {&scenario.model, scenario.reference ? &*scenario.reference : nullptr}) {
    if (model != nullptr) model->layers.resize(layers);
  }
  return scenario;
}

}  // namespace

std::optional<ShallowPair> shallow_pair(const Scenario& scenario) {
  const ModelSpec& model = scenario.model;
  const Count period = period_of(model);
  // What the first layer of a kind brings, such as its mask, must be in both models so as not to count as growth.
  const Count periods = (model.depth() - std::max(irregular_layers(model, scenario.job), period)) / period;
  const Count fewest = model.depth() - periods * period;
  const bool has_like_reference = !scenario.reference || mix_alike(scenario.reference->layers, model.layers);
  if (2 * fewest + period >= model.depth() || !has_like_reference || names_a_layer(scenario.job, model) ||
      scenario.job.megatron()) {
    return std::nullopt;
  }
  return ShallowPair{with_layers(scenario, fewest), with_layers(scenario, fewest + period), periods - 1};
}

Bytes RoughNeed::least_on_device() const {
  Bytes most = 0;
  for (std::size_t i = 1; i < device.size(); i += 2) most = std::max(most, device[i]);
  return most;
}

RoughNeed rough_need(const ShallowPair& pair, const Workload& workload) {
  const auto measure = [&](const Scenario& scenario) {
    const Recording recording = record_training(scenario, workload);
    return RoughNeed{needs_by_pass(recording, scenario.cluster.allocator), replay_on_host(recording, scenario).peak};
  };
  const auto grown = [&](Bytes first, Bytes second) {
    return second + pair.times * std::max<Bytes>(second - first, 0);
  };
  const RoughNeed shallow = measure(pair.shallow);
  RoughNeed need = measure(pair.deeper);
  std::ranges::transform(shallow.device, need.device, need.device.begin(), grown);
  need.host = grown(shallow.host, need.host);
  return need;
}

}  // namespace memplan
