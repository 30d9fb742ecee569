#include "simulator/strategies/zero/sharded_optimizer.hpp"

#include <algorithm>
#include <limits>

#include "simulator/strategies/saving.hpp"
#include "simulator/strategies/zero/common.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {

// Mirrors _create_fp16_partitions_with_defragmentation, and then _setup_for_real_optimizer.
ShardedOptimizer::ShardedOptimizer(const TunedModel& model, const Job& job, const DeepSpeed& config, Shards& shards)
    : config_(config), shards_(shards), optimizer_(model, job) {
  const Offload& offload = config.parameter_offload;
  Count room_on_host = offload.to_nvme() ? offload.max_in_cpu : std::numeric_limits<Count>::max();
  for (const auto& [dtype, parameters] : by_dtype(model.trainable())) {
    if (!offload) pack_on_device(parameters, dtype);
  }
  for (const Parameters& group : model.optimizer_groups()) {
    std::vector<SubGroup> sub_groups = split(group);
    if (offload) pack_on_host(sub_groups, room_on_host);
    sub_groups_.insert(sub_groups_.end(), sub_groups.begin(), sub_groups.end());
  }
  largest_ = std::ranges::max(sub_groups_, {}, &SubGroup::numel).numel;
  if (swaps_parameters_) {
    kept_.push_back(buffer("swap buffer", Role::weights, largest_, sub_groups_.front().dtype, Place::host));
  }
  make_masters();
  make_gradients();
}

// Mirrors _create_fp16_sub_groups.
std::vector<ShardedOptimizer::SubGroup> ShardedOptimizer::split(const Parameters& group) const {
  std::vector<SubGroup> sub_groups;
  for (const auto& [dtype, parameters] : by_dtype(group)) {
    sub_groups.push_back({dtype});
    for (Parameter* parameter : parameters) {
      const SubGroup& last = sub_groups.back();
      if (!last.parameters.empty() && last.numel >= config_.sub_group) sub_groups.push_back({dtype});
      sub_groups.back().parameters.push_back(parameter);
      sub_groups.back().numel += shards_.shard_numel(*parameter);
    }
  }
  return sub_groups;
}

// Mirrors defragment.
void ShardedOptimizer::pack_on_device(const Parameters& parameters, DType dtype) {
  const Count numel = shards_.shard_numel(parameters);
  const Tensor on_host = buffer("defragment", Role::weights, numel, dtype, Place::host);
  for (const Parameter* parameter : parameters) shards_.move_shard(*parameter, {});
  runtime().record(Event::Kind::empty_cache);
  const Tensor flat = buffer("shards", Role::weights, numel, dtype);
  for (const Parameter* parameter : parameters) shards_.move_shard(*parameter, flat);
}

// Mirrors _create_param_groups_fp16_flat_cpu_memory. This buffer is pinned whatever `pin_memory` says. Sub-groups for
// which it has no room stay on NVMe.
void ShardedOptimizer::pack_on_host(std::vector<SubGroup>& sub_groups, Count& room) {
  Count numel = 0;
  for (const SubGroup& sub_group : sub_groups) numel += sub_group.numel;
  const Tensor flat = host_buffer("shards", Role::weights, std::min(numel, room), sub_groups.front().dtype, true);
  room -= flat.numel();
  Count end = 0;
  for (const SubGroup& sub_group : sub_groups) {
    end += sub_group.numel;
    swaps_parameters_ |= end > flat.numel();
    if (end > flat.numel()) continue;
    for (const Parameter* parameter : sub_group.parameters) shards_.move_shard(*parameter, flat);
  }
}

// Mirrors _create_fp32_partitions.
void ShardedOptimizer::make_masters() {
  constexpr Count kSwappedCopies = 4;  // the masters, their gradients and their two moments
  const Offload& offload = config_.optimizer_offload;
  if (offload.to_nvme()) {
    kept_.push_back(buffer("swap buffers", Role::optimizer, offload.buffer_count * largest_, DType::fp32, Place::host));
  }
  const Behaviour& behaviour = runtime().behaviour;
  const Place place = offload ? Place::host : Place::device;
  Tensor widened;  // a local variable, so it lasts until the next is made
  for (SubGroup& sub_group : sub_groups_) {
    sub_group.is_swapped = offload.to_nvme() && sub_group.numel * size_of(DType::fp32) >= kSmallestSwapped;
    if (sub_group.is_swapped) {
      sub_group.master =
          buffer("optimizer", Role::optimizer, kSwappedCopies * sub_group.numel, DType::fp32, Place::nvme);
      continue;
    }
    const bool converts = sub_group.dtype != DType::fp32 || bool{offload} != bool{config_.parameter_offload};
    if (converts) widened = buffer("to", Role::optimizer, sub_group.numel, DType::fp32, place);
    if (offload) {
      const bool pins = offload.pins_memory && behaviour.stage3_pins_masters;
      sub_group.master = host_buffer("master weights", Role::optimizer, sub_group.numel, DType::fp32, pins);
    } else if (converts || behaviour.stage3_copies_fp32_shards) {
      sub_group.master = buffer("master weights", Role::optimizer, sub_group.numel, DType::fp32);
    } else {
      sub_group.master = shards_.shard(*sub_group.parameters.front()).alias(Shape{sub_group.numel});
    }
  }
}

// Mirrors initialize_optimizer_states.
void ShardedOptimizer::make_gradients() {
  const Offload& offload = config_.optimizer_offload;
  const Tensor zeros = buffer("zeros", Role::gradients, largest_, DType::fp32, offload ? Place::host : Place::device);
  if (!offload) return;
  if (offload.to_nvme()) kept_.push_back(zeros);
  for (const SubGroup& sub_group : sub_groups_) {
    if (sub_group.is_swapped) continue;
    kept_.push_back(host_buffer("fp32 gradients", Role::gradients, sub_group.numel, DType::fp32, offload.pins_memory));
  }
}

// Mirrors step, which calls _get_norm_groups, and then _prepare_sub_group and _optimizer_step for each sub-group.
void ShardedOptimizer::step() {
  const bool is_on_device = !config_.optimizer_offload;
  for (const SubGroup& sub_group : sub_groups_) {
    for (const Parameter* parameter : sub_group.parameters) {  // for the norm
      if (is_on_device) {
        converted(shards_.shard_numel(*parameter) / parameter->copies(), sub_group.dtype, DType::fp64, Role::gradients);
      }
    }
  }
  for (const SubGroup& sub_group : sub_groups_) {
    Tensor gradient;
    if (is_on_device && sub_group.parameters.size() > 1) {
      gradient = buffer("flatten", Role::gradients, sub_group.numel, sub_group.dtype);
    }
    if (is_on_device && sub_group.dtype != DType::fp32) {
      gradient = converted(sub_group.numel, sub_group.dtype, DType::fp32, Role::gradients);
    }
    if (sub_group.is_swapped) {
      runtime().spend(&Work::nvme_bytes, 2 * sub_group.master.bytes());  // in, and out again
      runtime().spend(&Work::host_update_bytes, sub_group.numel * size_of(DType::fp32));
    } else {
      optimizer_.step({sub_group.master});
    }
    if (!is_on_device && !config_.parameter_offload) return_weights(sub_group);
  }
}

// Mirrors _reassign_or_swap_out_partitioned_parameters. Pinned masters come back through two pinned pieces if the
// weights are bfloat16. Otherwise they come back whole, and are cast on the device.
void ShardedOptimizer::return_weights(const SubGroup& sub_group) {
  constexpr Count kPiece = 1 << 26;
  transfer(sub_group.numel * size_of(sub_group.dtype), sub_group.master.place());
  if (sub_group.master.place() != Place::pinned) return;
  if (sub_group.dtype != DType::bf16 || !(config_.forces_cpu_adam || config_.names_optimizer)) {
    buffer("updated weights", Role::optimizer, sub_group.numel, DType::fp32);
  } else if (!pieces_) {
    pieces_ = host_buffer("updated weights", Role::optimizer, 2 * kPiece, sub_group.dtype, true);
  }
}

void ShardedOptimizer::save() const {
  for (const SubGroup& sub_group : sub_groups_) save_tensors({sub_group.master});
}

// The rank reads its masters and their two moments to the host first.
void ShardedOptimizer::resume() {
  Bytes state = 0;
  for (const SubGroup& sub_group : sub_groups_) state += sub_group.is_swapped ? 0 : 3 * sub_group.master.bytes();
  const Tensor checkpoint = buffer("resume", Role::optimizer, state, DType::boolean, Place::host);
  for (const SubGroup& sub_group : sub_groups_) {
    if (!sub_group.is_swapped) optimizer_.step({sub_group.master});
  }
}

}  // namespace memplan
