#pragma once

#include <map>
#include <optional>

#include "simulator/strategies/zero/shards.hpp"

namespace memplan {

// Follows a ZeRO-3 rank's gradients into a bucket, through the reduce-scatter, and into one buffer of shards. The
// functions that its methods name are those of runtime/zero/stage3.py, DeepSpeedZeroOptimizer_Stage3.
class ShardedGradients {
 public:
  ShardedGradients(const TunedModel& model, const Job& job, const DeepSpeed& config, const Shards& shards, Count ranks);

  void add(Parameter& parameter, bool ends_step);
  void finish(bool ends_step);
  void check_for_overflow() const;

 private:
  // The gradients of one dtype.
  struct Bucket {
    Tensor buffer;
    Tensor sums;
    Parameters waiting;
    Count waiting_numel = 0;
  };

  void reduce(Bucket& bucket, bool ends_step);
  void store(const Parameter& parameter, Place sums, bool ends_step) const;

  const DeepSpeed& config_;
  const Shards& shards_;
  Count ranks_;
  Stream stream_;
  std::optional<DType> only_dtype_;  // in which older releases reduce and sum all gradients
  std::map<DType, Bucket> buckets_;
  Tensor staging_;
  Holding holding_{[this](References& references) {
    for (const auto& [dtype, bucket] : buckets_) {
      references.add(Holder::zero_buckets, bucket.buffer);
      references.add(Holder::zero_gradients, bucket.sums);
    }
  }};
};

}  // namespace memplan
