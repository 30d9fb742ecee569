#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "simulator/strategies/tuned_model.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {

// ZeRO-3's parameters: each rank keeps a shard of every one, and the whole only while it is gathered.
// It mirrors runtime/zero/partition_parameters.py, Init.
class Shards {
 public:
  enum class Status { partitioned, in_flight, gathered };

  Shards(const TunedModel& model, const DeepSpeed& config, Count ranks);

  Count shard_numel(const Parameter& parameter) const {
    return parameter.copies() * ceil_div(parameter.numel_of_one(), ranks_);
  }
  Count shard_numel(const Parameters& parameters) const;
  const Tensor& shard(const Parameter& parameter) const { return entry(parameter).shard; }
  void move_shard(const Parameter& parameter, const Tensor& home) { entry(parameter).shard = home; }
  Status status(const Parameter& parameter) const { return entry(parameter).status; }

  void partition(const Parameter& parameter);  // makes the shard if there is none yet
  void gather(const Parameters& parameters);

  void start_gather(const Parameters& parameters, Overlap overlap);
  void wait(const Parameters& parameters);
  void wait(const Parameter& parameter);
  void wait_for_all(Parameters parameters, const std::function<void(const Parameter&)>& after_each);
  bool is_awaited(const Parameter& parameter) const { return entry(parameter).gather != nullptr; }

 private:
  struct Gather {
    Count started_as = 0;
    Parameters parameters;     // that have yet to be copied out
    std::vector<Tensor> flat;  // one for each dtype
  };

  struct Entry {
    Tensor shard;
    Status status = Status::gathered;
    std::shared_ptr<Gather> gather;
  };

  void copy_out(const Parameter& parameter);  // with all others of its gather
  Entry& entry(const Parameter& parameter) { return entries_[parameter.index()]; }
  const Entry& entry(const Parameter& parameter) const { return entries_[parameter.index()]; }
  Tensor make_shard(const Parameter& parameter) const;
  Tensor shard_on_device(const Parameter& parameter) const;
  Tensor whole(const Parameter& parameter, Count numel) const;

  const DeepSpeed& config_;
  Count ranks_;
  Stream gather_stream_;
  Count gathers_started_ = 0;
  std::vector<Entry> entries_;  // by parameter index
  Holding holding_;
};

// DeepSpeed swaps nothing smaller to NVMe.
inline constexpr Bytes kSmallestSwapped = kMiB;

}  // namespace memplan
