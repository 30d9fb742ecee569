#pragma once

#include <map>

#include "simulator/strategies/engine.hpp"

namespace memplan {

// Those of each dtype, the narrowest first. ZeRO-3 keeps fp32 adapters apart from 16-bit weights that train.
std::map<DType, Parameters> by_dtype(const Parameters& parameters);

// `tensor.to(dtype)` outside autograd, for a flat run of `numel` elements. Empty if nothing has to be converted.
Tensor converted(Count numel, DType from, DType to, Role role);

// A host tensor that is made and then, if `pins`, copied to pinned memory.
Tensor host_buffer(const char* op, Role role, Count numel, DType dtype, bool pins);

// The buckets that DeepSpeed sends for these gradients. That is one, unless they are a bundle that overfills it.
Count buckets_filled(const Parameters& waiting, Count bucket);

inline constexpr Count kStage0Chunk = 500'000'000;

// Mirrors runtime/engine.py, DeepSpeedEngine.allreduce_no_retain. Tensors join a chunk until it is over `limit`. A
// chunk of several tensors is flattened into a copy, and each chunk is cast to `sent`.
void all_reduce_in_chunks(const std::vector<Count>& sizes, Count limit, DType dtype, DType sent);

// What stages 0 to 2 share: every rank has all the weights.
class ReplicatedEngine : public Engine {
 public:
  ModelOutput forward(const Batch& batch) override { return model_(batch); }

 protected:
  ReplicatedEngine(const TunedModel& model, const Job& job, const DeepSpeed& config);

  Tensor make_master(Count numel) const;  // `clone().float()`
  void drop_gradients() const;
  void save_with(const std::vector<Tensor>& masters, const std::vector<Tensor>& moments) const;
  void resume_with(const std::vector<Tensor>& masters) const;

  const TunedModel& model_;
  const Job& job_;
  const DeepSpeed& config_;
  DType dtype_;  // of what trains
};

}  // namespace memplan
