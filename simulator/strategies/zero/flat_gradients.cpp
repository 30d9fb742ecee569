#include "simulator/strategies/zero/flat_gradients.hpp"

#include "simulator/strategies/zero/common.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {

FlatGradients::FlatGradients(const FlatLayout& layout, const Job& job, const DeepSpeed& config, DType dtype, Count rank)
    : layout_(layout), job_(job), config_(config), dtype_(dtype), rank_(rank), accumulated_(layout.groups().size()) {}

// Mirrors setup_buckets.
void FlatGradients::allocate_buckets() {
  if (!config_.has_contiguous_gradients || !buffers_.empty()) return;
  for (int i = config_.overlaps_communication ? 2 : 1; i > 0; --i) {
    buffers_.push_back(buffer("reduce bucket", Role::communication, config_.reduce_bucket, dtype_));
  }
}

void FlatGradients::renew_buckets() {
  buffers_.clear();
  allocate_buckets();
}

// Mirrors reduce_independent_p_g_buckets_and_remove_grads.
void FlatGradients::add(const Parameter& parameter, bool ends_step) {
  runtime().spend(&Work::parameter_hooks, parameter.copies());
  if (waiting_numel_ + parameter.numel() > config_.reduce_bucket) reduce(ends_step);
  if (config_.has_contiguous_gradients && parameter.numel() <= config_.reduce_bucket) {
    spend_in_place(parameter.numel() * size_of(dtype_));
    parameter.tensor.grad().set_data(buffers_.front());
  } else if (config_.has_contiguous_gradients && config_.optimizer_offload &&
             runtime().behaviour.offload_clones_oversize) {
    parameter.tensor.grad().set_data(buffer_for(parameter, "clone", Role::gradients, parameter.numel(), dtype_));
  }
  waiting_.push_back(&parameter);
  waiting_numel_ += parameter.numel();
}

// Mirrors reduce_ipg_grads.
void FlatGradients::reduce(bool ends_step) {
  if (waiting_.empty()) return;
  const Scoped stream(runtime().stream, config_.overlaps_communication ? Stream::reduce : Stream::compute);
  const Tensor oversize = waiting_.front()->tensor.grad().detach();  // a local variable holds it to the end
  if (config_.overlaps_communication) {
    for (const Parameter* parameter : std::exchange(reduced_elsewhere_, {})) parameter->tensor.set_grad({});
  }
  all_reduce(waiting_numel_ * size_of(dtype_), config_.overlaps_communication ? Overlap::with_compute : Overlap::none);
  make_slices();
  for (const Parameter* parameter : std::exchange(waiting_, {})) {
    if (layout_.share(*parameter, rank_) > 0) {
      if (config_.optimizer_offload) {
        offload(*parameter, ends_step);
      } else if (config_.has_contiguous_gradients) {
        keep(*parameter);
      }
    } else if (config_.stage == 2 && config_.overlaps_communication && !config_.has_contiguous_gradients) {
      reduced_elsewhere_.push_back(parameter);
    } else if (config_.stage == 2) {
      parameter->tensor.set_grad({});
    }
  }
  waiting_numel_ = 0;
}

// average_tensor cuts the bucket into one slice for each run of gradients with the same owner, and
// allreduce_and_scatter flattens several slices into a copy.
void FlatGradients::make_slices() const {
  const Scoped untimed(runtime().scope.repeats, 0);  // few buckets need the copy, and which ones is chance
  if (!config_.has_contiguous_gradients) {
    if (waiting_.size() > 1) buffer("flatten", Role::communication, waiting_numel_, dtype_);
    return;
  }
  if (!config_.reduces_scattered) return;
  std::vector<Count> slices;
  Count previous_owner = -1;
  for (const Parameter* parameter : waiting_) {
    const auto [first, last] = layout_.owners(*parameter);
    for (Count owner = first; owner <= last; previous_owner = owner++) {
      if (owner != previous_owner) slices.push_back(0);
      slices.back() += layout_.share(*parameter, owner);
    }
  }
  all_reduce_in_chunks(slices, config_.reduce_bucket, dtype_, dtype_);
}

// Mirrors copy_grads_in_partition. Its buffer holds the whole of each parameter that reaches into the partition.
void FlatGradients::keep(const Parameter& parameter) {
  if (!partition_) partition_ = buffer("gradient partition", Role::gradients, layout_.touched_numel(rank_), dtype_);
  parameter.tensor.grad().set_data(partition_);
}

// Mirrors async_accumulate_grad_in_cpu_via_gpu, and at a step's end async_inplace_copy_grad_to_fp32_buffer_from_gpu.
void FlatGradients::offload(const Parameter& parameter, bool ends_step) {
  const bool sums_own_share = runtime().behaviour.offload_sums_own_share;
  if (!accumulated_on_host_.contains(parameter.index()) && job_.accumulation > 1 &&
      !(runtime().behaviour.offload_skips_lone_sum && ends_step)) {
    // One sum serves a whole group, even those of its parameters that get no gradient.
    const auto group = std::ranges::find_if(layout_.groups(), [&](const FlatLayout::Group& each) {
      return sums_own_share && std::ranges::count(each.parameters, &parameter) > 0;
    });
    const Tensor sum =
        host_buffer("gradient sum", Role::gradients, sums_own_share ? group->partition : parameter.numel(), dtype_,
                    config_.optimizer_offload.pins_memory);
    accumulated_on_host_[parameter.index()] = sum;
    for (const Parameter* other : sums_own_share ? group->parameters : Parameters()) {
      accumulated_on_host_[other->index()] = sum;
    }
  }
  const Place host = config_.optimizer_offload.pins_memory ? Place::pinned : Place::host;
  if (job_.accumulation > 1) transfer(2 * parameter.numel() * size_of(dtype_), host);  // the sum comes, and goes back
  if (!ends_step) return;
  transfer(layout_.share(parameter, rank_) * size_of(DType::fp32), host);
  const Scoped owner(runtime().scope.module, parameter.owner);
  const Count share = layout_.share(parameter, rank_);
  converted(share, dtype_, DType::fp64, Role::gradients);
  check_for_overflow(parameter.numel());
  const Tensor wide = converted(share, dtype_, DType::fp32, Role::gradients);
  parameter.tensor.set_grad({});
}

// Mirrors independent_gradient_partition_epilogue. The first micro-step's gradients stay where they are, and the later
// ones are added to them.
void FlatGradients::finish(bool ends_step) {
  reduce(ends_step);
  if (config_.overlaps_communication) runtime().record(Event::Kind::synchronize);
  reduced_elsewhere_.clear();
  for (std::size_t i = 0; i < accumulated_.size() && !config_.optimizer_offload; ++i) {
    if (!accumulated_[i].empty()) continue;
    for (const Parameter* parameter : layout_.touched(layout_.groups()[i], rank_)) {
      const Tensor gradient = parameter->tensor.grad();
      accumulated_[i].push_back(
          gradient ? gradient : buffer_for(*parameter, "zeros", Role::gradients, parameter->numel(), dtype_));
    }
  }
  buffers_.clear();
  partition_ = {};
}

// The sizes of the tensors that make up the rank's partition of a group, padding included.
std::vector<Count> FlatGradients::pieces(std::size_t group) const {
  std::vector<Count> sizes;
  Count rest = layout_.groups()[group].partition;
  for (const Parameter* parameter : layout_.touched(layout_.groups()[group], rank_)) {
    rest -= sizes.emplace_back(layout_.share(*parameter, rank_));
  }
  if (rest > 0) sizes.push_back(rest);
  return sizes;
}

// Mirrors _has_inf_or_nan.
void FlatGradients::check_for_overflow(Count numel) const {
  if (!runtime().behaviour.overflow_check_copies) return;
  const auto flags = [&](const char* op) { return buffer(op, Role::gradients, numel, DType::boolean); };
  const Tensor wide = converted(numel, dtype_, DType::fp32, Role::gradients);
  const Tensor is_nan = flags("isnan");
  Tensor is_inf = buffer("abs", Role::gradients, numel, DType::fp32);
  is_inf = flags("isinf");
  const Tensor either = flags("logical_or");
  buffer("to", Role::gradients, numel, DType::fp32);
}

// Mirrors has_overflow_partitioned_grads_serial.
void FlatGradients::check_for_overflow() const {
  for (std::size_t group = 0; group < accumulated_.size(); ++group) {
    for (const Count numel : pieces(group)) check_for_overflow(numel);
  }
}

// Mirrors get_grad_norm_direct, which casts each piece to fp64.
void FlatGradients::measure_norm() const {
  for (std::size_t group = 0; group < accumulated_.size(); ++group) {
    for (const Count numel : pieces(group)) converted(numel, dtype_, DType::fp64, Role::gradients);
  }
}

// The part of step that flattens a group's gradients and casts them for the optimizer.
Tensor FlatGradients::take_as_fp32(std::size_t group) {
  const Count numel = layout_.groups()[group].partition;
  Tensor flat = pieces(group).size() > 1 ? buffer("flatten", Role::gradients, numel, dtype_) : Tensor();
  if (dtype_ != DType::fp32) {
    flat = converted(numel, dtype_, DType::fp32, Role::gradients);
  } else if (!flat && !accumulated_[group].empty()) {
    flat = accumulated_[group].front();
  }
  accumulated_[group].clear();
  return flat;
}

}  // namespace memplan
