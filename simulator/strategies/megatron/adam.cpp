#include "simulator/strategies/megatron/adam.hpp"

#include <cmath>

#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

// The host's allocator rounds up each pinned tensor, and there is one for each weight of each expert. So this takes a
// rank's part as whole tensors, evenly from all that train.
void pin_in_pieces(const char* op, Role role, const Parameters& parameters, Count numel, std::vector<Tensor>& kept) {
  const double share = static_cast<double>(numel) / static_cast<double>(std::max<Count>(numel_of(parameters), 1));
  double owed = 0;
  for (const Parameter* parameter : parameters) {
    const Count pieces = parameter->tensor.shape().rank() == 3 ? parameter->tensor.size(0) : 1;
    const Count each = parameter->numel() / pieces;
    for (owed += share * static_cast<double>(parameter->numel()); owed >= 1 && numel > 0;) {
      kept.push_back(buffer(op, role, std::min(each, numel), DType::fp32, Place::pinned));
      owed -= static_cast<double>(each);
      numel -= each;
    }
  }
}

}  // namespace

// DistributedOptimizer._build_model_and_main_param_groups makes fp32 master weights, unless the optimizer is
// precision-aware. cpu_offloading/hybrid_optimizer.py, _get_sub_optimizer_param_groups, then makes its own.
MegatronAdam::MegatronAdam(const Megatron& config, DType dtype, const Parameters& trainable, Count numel)
    : config_(config),
      state_(config.adam),
      dtype_(dtype),
      trainable_(trainable),
      numel_(numel),
      on_host_(std::llround(static_cast<double>(numel) * state_.offloaded.value_or(0))),
      on_device_(numel - on_host_) {
  if (!state_.is_precision_aware) {
    masters_.push_back(buffer("master weights", Role::optimizer, numel, DType::fp32));
    pin_in_pieces("master weights", Role::optimizer, trainable_, on_host_, masters_);
  } else if (state_.offloaded) {
    masters_.push_back(buffer("master weights", Role::optimizer, on_device_, DType::fp32));
    masters_.push_back(buffer("master weights", Role::optimizer, on_host_, DType::fp32, Place::host));
  }
}

// Mirrors optimizer.py, MixedPrecisionOptimizer.step, and FusedAdam.step, which widens all narrow states at once.
void MegatronAdam::step() {
  constexpr Bytes kAccesses = 10;  // of fused Adam, with the clipping
  const Count to_widen = !state_.is_precision_aware ? numel_ : state_.offloaded ? on_device_ : 0;
  const Tensor widened = buffer("to", Role::gradients, config_.has_fp32_gradients ? 0 : to_widen, DType::fp32);
  if (moments_.empty()) {
    moments_.push_back(buffer("exp_avg", Role::optimizer, on_device_, state_.first_moment));
    moments_.push_back(buffer("exp_avg_sq", Role::optimizer, on_device_, state_.second_moment));
    if (state_.is_precision_aware && !state_.offloaded) {
      masters_.push_back(buffer("master weights", Role::optimizer, numel_, state_.master_beside(dtype_)));
    }
    if (on_host_ > 0) {
      moments_.push_back(buffer("exp_avg", Role::optimizer, 2 * on_host_, DType::fp32, Place::host));
      pin_in_pieces("fp32 gradients", Role::gradients, trainable_, on_host_, moments_);
    }
  }
  std::vector<Tensor> unscaled;
  for (const DType dtype : {state_.first_moment, state_.second_moment, state_.master}) {
    if (dtype != DType::fp32) unscaled.push_back(buffer("to", Role::optimizer, on_device_, DType::fp32));
  }
  runtime().spend(&Work::memory_bytes, kAccesses * on_device_ * size_of(DType::fp32));
  if (on_host_ > 0) step_on_host();
}

// Mirrors HybridDeviceOptimizer.step: the gradients go to the host, and the stepped weights come back.
void MegatronAdam::step_on_host() const {
  const Bytes bytes = on_host_ * size_of(DType::fp32);
  transfer(bytes, Place::pinned);
  runtime().spend(&Work::host_update_bytes, bytes);
  transfer(bytes, state_.is_precision_aware ? Place::host : Place::pinned);
}

}  // namespace memplan
