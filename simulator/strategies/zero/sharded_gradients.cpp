#include "simulator/strategies/zero/sharded_gradients.hpp"

#include <algorithm>
#include <cstdint>

#include "simulator/strategies/zero/common.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {

// Mirrors _setup_for_real_optimizer.
ShardedGradients::ShardedGradients(const TunedModel& model, const Job& job, const DeepSpeed& config,
                                   const Shards& shards, Count ranks)
    : config_(config),
      shards_(shards),
      ranks_(ranks),
      stream_(config.overlaps_communication ? Stream::reduce : Stream::compute) {
  const DType engine_dtype = job.half_precision.value_or(DType::fp32);
  if (config.has_contiguous_gradients) {
    buckets_[engine_dtype].buffer = buffer("reduce bucket", Role::communication, config.reduce_bucket, engine_dtype);
  }
  const Offload& offload = config.optimizer_offload;
  if (!runtime().behaviour.stage3_reduces_in_own_dtype || config.builds_in_fp32) only_dtype_ = engine_dtype;
  for (const auto& [own_dtype, parameters] : by_dtype(model.trainable())) {
    const DType dtype = only_dtype_.value_or(own_dtype);
    Bucket& bucket = buckets_[dtype];
    // Adapters that stay in fp32 get a bucket of their own, no larger than they can fill.
    if (config.has_contiguous_gradients && dtype != engine_dtype) {
      bucket.buffer =
          buffer("reduce bucket", Role::communication, std::min(config.reduce_bucket, numel_of(parameters)), dtype);
    }
    const Count numel = shards.shard_numel(parameters);
    bucket.sums = offload ? host_buffer("gradient shards", Role::gradients, numel, dtype, offload.pins_memory)
                          : buffer("gradient shards", Role::gradients, numel, dtype);
  }
  if (offload && runtime().behaviour.stage3_stages_gradients) {
    const Parameter* largest = std::ranges::max(model.trainable(), {}, &Parameter::numel);
    staging_ = host_buffer("gradient staging", Role::gradients, shards.shard_numel(*largest), DType::fp32, true);
  }
}

// Mirrors reduce_independent_p_g_buckets_and_remove_grads and __add_grad_to_ipg_bucket.
void ShardedGradients::add(Parameter& parameter, bool ends_step) {
  const DType dtype = parameter.tensor.dtype();
  Bucket& bucket = buckets_.at(only_dtype_.value_or(dtype));
  runtime().spend(&Work::parameter_hooks, parameter.copies());
  runtime().spend(&Work::shard_views, ranks_ * parameter.copies());
  if (bucket.waiting_numel + parameter.numel() > config_.reduce_bucket) reduce(bucket, ends_step);
  if (bucket.buffer && parameter.numel() <= config_.reduce_bucket) {
    const Scoped stream(runtime().stream, stream_);
    spend_in_place(parameter.numel() * size_of(dtype));
    parameter.tensor.grad().record_stream();
    parameter.tensor.grad().set_data(bucket.buffer);
  }
  bucket.waiting.push_back(&parameter);
  bucket.waiting_numel += parameter.numel();
}

// Mirrors independent_gradient_partition_epilogue.
void ShardedGradients::finish(bool ends_step) {
  for (auto& [dtype, bucket] : buckets_) reduce(bucket, ends_step);
  runtime().record(Event::Kind::synchronize);
}

// Mirrors __reduce_and_partition_ipg_grads. A lone gradient that divides evenly is scattered where it lies; all others
// are first interleaved in a copy.
void ShardedGradients::reduce(Bucket& bucket, bool ends_step) {
  constexpr Count kMaxParamReduceEvents = 2;
  if (bucket.waiting.empty()) return;
  runtime().limit_events(Stream::reduce, kMaxParamReduceEvents);
  const DType dtype = bucket.sums.dtype();
  const Scoped stream(runtime().stream, stream_);
  exchange(bucket.waiting_numel * size_of(dtype),
           config_.overlaps_communication ? Overlap::with_compute : Overlap::none,
           buckets_filled(bucket.waiting, config_.reduce_bucket));
  Tensor reduced;
  if (!config_.reduces_scattered && bucket.buffer && bucket.waiting_numel <= config_.reduce_bucket) {
    const bool copies = ranks_ > 1 && runtime().behaviour.stage3_rescales_bucket;
    reduced = buffer("mul", Role::communication, copies ? bucket.waiting_numel : 0, dtype);
  } else if (bucket.waiting.size() == 1 && bucket.waiting_numel % ranks_ == 0) {
    reduced = bucket.waiting.front()->tensor.grad().detach();
    if (config_.offloads_in_fp32) reduced = buffer("to", Role::communication, bucket.waiting_numel, dtype);
  } else {
    // __avg_scatter_grads first casts each gradient to the dtype of the exchange.
    Count narrowed = 0;
    for (const Parameter* parameter : bucket.waiting) {
      if (parameter->tensor.grad().dtype() != dtype) narrowed += parameter->numel();
    }
    const Tensor copies = buffer("to", Role::communication, narrowed, dtype);
    reduced = buffer("reduce_scatter", Role::communication, shards_.shard_numel(bucket.waiting) * ranks_, dtype);
  }
  std::ranges::sort(bucket.waiting, {}, &Parameter::index);
  for (const Parameter* parameter : std::exchange(bucket.waiting, {})) {
    store(*parameter, bucket.sums.place(), ends_step);
  }
  bucket.waiting_numel = 0;
  runtime().record_event(Stream::reduce);
}

// Mirrors partition_grads. Offloaded sums come back to the device to be added to, measured and widened.
void ShardedGradients::store(const Parameter& parameter, Place sums, bool ends_step) const {
  constexpr Count kNormChunk = 250'000'000;
  const Scoped owner(runtime().scope.module, parameter.owner);
  const Count numel = shards_.shard_numel(parameter) / parameter.copies();
  const Scoped in_turn(runtime().scope.repeats, static_cast<std::uint16_t>(parameter.copies()));
  const DType dtype = config_.offloads_in_fp32 ? only_dtype_.value_or(DType::fp32) : parameter.tensor.dtype();
  const Tensor sum = config_.optimizer_offload ? buffer("gradient shard", Role::gradients, numel, dtype) : Tensor();
  spend_in_place(numel * size_of(dtype));
  transfer(2 * numel * size_of(dtype), sums);
  if (sum && ends_step) {
    transfer(numel * size_of(DType::fp32), sums);
    converted(std::min(numel, kNormChunk), dtype, DType::fp64, Role::gradients);
    converted(numel, dtype, DType::fp32, Role::gradients);
  }
  parameter.tensor.grad().record_stream();
  parameter.tensor.set_grad({});
}

// Mirrors has_overflow.
void ShardedGradients::check_for_overflow() const {
  const Scoped stream(runtime().stream, stream_);
  for (const auto& [dtype, bucket] : buckets_) {
    if (!bucket.sums) continue;
    const Place place = bucket.sums.is_on_device() ? Place::device : Place::host;
    const Tensor magnitudes = buffer("abs", Role::gradients, bucket.sums.numel(), dtype, place);
    buffer("isinf", Role::gradients, bucket.sums.numel(), DType::boolean, place);
  }
}

}  // namespace memplan
