#include "simulator/strategies/megatron/stage.hpp"

#include <algorithm>
#include <iterator>

#include "simulator/strategies/megatron/recomputation.hpp"
#include "simulator/strategies/model_share.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

bool is_expert(const Parameter& parameter) { return parameter.name.find(".experts.") != std::string::npos; }

}  // namespace

// The flat buffers are those of distributed/param_and_grad_buffer.py, _ParamAndGradBuffer.
MegatronStage::MegatronStage(const Scenario& scenario, Count stage, bool has_busiest_experts)
    : scenario_(scenario),
      config_(*scenario.job.megatron()),
      dtype_(scenario.job.half_precision.value()),
      checkpointed_(scenario.job) {
  checkpointed_.checkpoints = true;
  const ParallelLayout& layout = config_.layout;
  dense_.ranks = scenario.cluster.ranks / (layout.pipeline * layout.tensor);
  experts_.ranks =
      std::max<Count>(scenario.cluster.ranks / (layout.pipeline * layout.experts * layout.expert_tensor), 1);
  runtime().accumulates_in_products = config_.fuses_accumulation;
  Parameters trainable;
  for (Count chunk = 0; chunk < layout.chunks; ++chunk) {
    ModelSpec& spec = specs_.emplace_back(megatron_chunk(scenario.model, layout, chunk * layout.pipeline + stage));
    spec.dtype = dtype_;
    if (has_busiest_experts) spec.share.experts_load = config_.experts_load;
    load(chunks_.emplace_back(scenario, spec, checkpointed_));
    std::ranges::copy(chunks_.back().trainable(), std::back_inserter(trainable));
  }
  const Count numel = dense_.numel + experts_.numel;
  gradients_ = buffer("main gradients", Role::gradients, numel, config_.has_fp32_gradients ? DType::fp32 : dtype_);
  if (config_.shards_optimizer) {
    const Tensor flat = buffer("flat weights", Role::weights, numel, dtype_);
    for (const Parameter* parameter : trainable) parameter->tensor.set_data(flat);
  }
  adam_.emplace(config_, dtype_, trainable, own_numel());
  if (config_.empties_cache_after_setup) runtime().record(Event::Kind::empty_cache);
}

void MegatronStage::load(const TunedModel& chunk) {
  cut_linear_layers(chunk.module(), config_.fuses_accumulation);
  for (const Parameter* parameter : chunk.all()) {
    parameter->tensor.set_data(buffer_for(*parameter, "weight", Role::weights, parameter->numel(), dtype_));
    if (parameter->is_trainable()) (is_expert(*parameter) ? experts_ : dense_).numel += parameter->numel();
  }
  choose_recomputation(chunk.module(), scenario_.job);
  if (VisionTower* tower = chunk.module().tower) {
    tower->input_requires_grad = scenario_.job.tuning == Tuning::lora && config_.recomputation.of_tower &&
                                 std::ranges::any_of(tower->parameters(), &Parameter::is_trainable);
  }
}

Count MegatronStage::own_numel() const {
  if (!config_.shards_optimizer) return dense_.numel + experts_.numel;
  return ceil_div(dense_.numel, dense_.ranks) + ceil_div(experts_.numel, experts_.ranks);
}

void MegatronStage::backward(Count chunk, const Tensor& output, const Tensor& gradient) {
  const Scoped hooks(runtime().gradient_hooks, this);
  in_backward_ = chunk;
  if (output.requires_grad()) memplan::backward(output, gradient);
}

// DistributedDataParallel._make_backward_post_hook adds a gradient to the main buffer and drops it. Where the matrix
// product has added it already, Transformer Engine hands autograd a stand-in, and keeps one of each shape for good.
void MegatronStage::after_gradient(int parameter) {
  const Tensor& weight = chunks_[in_backward_].module().parameter(parameter).tensor;
  if (weight.grad().has_data()) {
    spend_in_place(2 * weight.bytes());
  } else if (weight.numel() > 0) {
    const Shape shape{weight.size(-2), weight.size(-1)};
    if (std::ranges::count(stand_ins_, shape, &Tensor::shape) == 0) {
      stand_ins_.push_back(buffer("dummy gradient", Role::gradients, shape.numel(), dtype_).alias(shape));
    }
  }
  weight.set_grad({});
}

// The traffic of _ParamAndGradBucketGroup.start_grad_sync and start_param_sync.
void MegatronStage::spend_on_replicas() const {
  const auto exchange_with = [](const Replicated& part, Bytes each, bool overlaps) {
    if (part.ranks > 1) {
      exchange(part.numel * each / part.ranks * (part.ranks - 1), overlaps ? Overlap::with_compute : Overlap::none);
    }
  };
  for (const Replicated& part : {dense_, experts_}) {
    exchange_with(part, size_of(gradients_.dtype()) * (config_.shards_optimizer ? 1 : 2), config_.overlaps_gradients);
    if (config_.shards_optimizer) exchange_with(part, size_of(dtype_), config_.overlaps_weights);
  }
}

// Mirrors mcore_bridge/bridge/gpt_bridge.py, GPTBridge._get_weight. The parts of an embedding are gathered straight
// into one tensor. Those of a layer are gathered and then joined, and so are a rank's experts.
void MegatronStage::export_weights() const {
  runtime().record(Event::Kind::empty_cache);
  Count largest = 0;
  for (const TunedModel& chunk : chunks_) {
    for (const Parameter* parameter : chunk.base()) {
      const Count parts = is_expert(*parameter) ? config_.layout.expert_tensor : config_.layout.tensor;
      const Count copies = parameter->name.find("layers.") != std::string::npos ? 2 : parts > 1 ? 1 : 0;
      largest = std::max(largest, copies * parts * parameter->numel());
    }
  }
  buffer("all_gather", Role::gathered_weights, largest, dtype_);
}

// Mirrors DistributedOptimizer.get_parameter_state_dp_zero. The first rank of each set of replicas gathers the set's
// state on its host. Those first ranks are neighbours, so one node may hold several. A save in shards
// copies only each rank's own part to the host.
void MegatronStage::save() const {
  if (config_.exports_weights) export_weights();
  const Count node = scenario_.cluster.ranks_per_node();
  const Bytes each = size_of(dtype_) + (scenario_.job.saves_optimizer ? 3 * size_of(DType::fp32) : 0);
  const Count stage_ranks = scenario_.cluster.ranks / config_.layout.pipeline;
  const auto of_node = [&](const Replicated& part) {
    return each * part.numel * std::min(node, stage_ranks / part.ranks * ceil_div(node, stage_ranks));
  };
  runtime().recording.host_bytes_of_saver =
      config_.gathers_state_to_save ? of_node(dense_) + of_node(experts_) : each * own_numel() * node;
}

}  // namespace memplan
