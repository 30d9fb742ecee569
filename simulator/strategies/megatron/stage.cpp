#include "simulator/strategies/megatron/stage.hpp"

#include <algorithm>

#include "simulator/strategies/model_share.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

bool is_expert(const Parameter& parameter) { return parameter.name.find(".experts.") != std::string::npos; }

}  // namespace

// The flat buffers are those of distributed/param_and_grad_buffer.py, _ParamAndGradBuffer.
MegatronStage::MegatronStage(const Scenario& scenario, Count stage, bool has_busiest_experts)
    : scenario_(scenario), config_(*scenario.job.megatron()), dtype_(scenario.job.half_precision.value()) {
  const ParallelLayout& layout = config_.layout;
  dense_.ranks = scenario.cluster.ranks / (layout.pipeline * layout.tensor);
  experts_.ranks =
      std::max<Count>(scenario.cluster.ranks / (layout.pipeline * layout.experts * layout.expert_tensor), 1);
  runtime().accumulates_in_products = config_.fuses_accumulation;
  for (Count chunk = 0; chunk < layout.chunks; ++chunk) {
    ModelSpec& spec = specs_.emplace_back(megatron_chunk(scenario.model, layout, chunk * layout.pipeline + stage));
    spec.dtype = dtype_;
    if (has_busiest_experts) spec.share.experts_load = config_.experts_load;
    load(chunks_.emplace_back(scenario, spec, scenario.job));
  }
  const Count numel = dense_.numel + experts_.numel;
  buffers_.push_back(
      buffer("main gradients", Role::gradients, numel, config_.has_fp32_gradients ? DType::fp32 : dtype_));
  if (config_.shards_optimizer) {
    const Tensor flat = buffer("flat weights", Role::weights, numel, dtype_);
    for (const TunedModel& chunk : chunks_) {
      for (const Parameter* parameter : chunk.trainable()) parameter->tensor.set_data(flat);
    }
  }
  buffers_.push_back(buffer("master weights", Role::optimizer, own_numel(), DType::fp32));
}

void MegatronStage::load(const TunedModel& chunk) {
  cut_linear_layers(chunk.module(), config_.fuses_accumulation);
  for (const Parameter* parameter : chunk.all()) {
    parameter->tensor.set_data(buffer_for(*parameter, "weight", Role::weights, parameter->numel(), dtype_));
    if (parameter->is_trainable()) (is_expert(*parameter) ? experts_ : dense_).numel += parameter->numel();
  }
  for (Count layer = 0; DecoderLayer * block : chunk.module().all<DecoderLayer>()) {
    if (layer++ >= config_.recomputed_layers.value_or(layer)) block->wrapper = nullptr;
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
    exchange_with(part, size_of(buffers_.front().dtype()) * (config_.shards_optimizer ? 1 : 2),
                  config_.overlaps_gradients);
    if (config_.shards_optimizer) exchange_with(part, size_of(dtype_), config_.overlaps_weights);
  }
}

// Mirrors optimizer/optimizer.py, MixedPrecisionOptimizer.step.
void MegatronStage::step() {
  constexpr Bytes kAccesses = 10;  // of fused Adam, with the clipping
  const Tensor widened = buffer("to", Role::gradients, config_.has_fp32_gradients ? 0 : own_numel(), DType::fp32);
  if (moments_.empty()) {
    for (const char* name : {"exp_avg", "exp_avg_sq"}) {
      moments_.push_back(buffer(name, Role::optimizer, own_numel(), DType::fp32));
    }
  }
  runtime().spend(&Work::memory_bytes, kAccesses * moments_.front().bytes());
}

// Mirrors DistributedOptimizer.get_parameter_state_dp_zero. The first rank of each set of replicas gathers the set's
// state on its host. Those first ranks are neighbours, so one node may hold several.
void MegatronStage::save() const {
  const Count node = scenario_.cluster.ranks_per_node();
  const Bytes each = size_of(dtype_) + (scenario_.job.saves_optimizer ? 3 * size_of(DType::fp32) : 0);
  const Count stage_ranks = scenario_.cluster.ranks / config_.layout.pipeline;
  const auto of_node = [&](const Replicated& part) {
    return each * part.numel * std::min(node, stage_ranks / part.ranks * ceil_div(node, stage_ranks));
  };
  runtime().recording.host_bytes_of_saver = of_node(dense_) + of_node(experts_);
}

}  // namespace memplan
