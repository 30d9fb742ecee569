#pragma once

#include <deque>
#include <vector>

#include "simulator/strategies/tuned_model.hpp"

namespace memplan {

// What one Megatron rank holds: its chunks of the model, a flat buffer of weights and one of gradients, and Adam's
// state with the master weights, which the distributed optimizer shards among the ranks that have the same weights.
// It mirrors two classes in megatron/core/: DistributedDataParallel (distributed/distributed_data_parallel.py) and
// DistributedOptimizer (optimizer/distrib_optimizer.py).
class MegatronStage final : public Hooks {
 public:
  MegatronStage(const Scenario& scenario, Count stage, bool has_busiest_experts);

  const TunedModel& chunk(Count index) const { return chunks_[index]; }
  void backward(Count chunk, const Tensor& output, const Tensor& gradient);
  void after_gradient(int parameter) override;
  void spend_on_replicas() const;
  void step();
  void save() const;

 private:
  // Parameters that several ranks hold alike. The experts have fewer such replicas than the rest of the model.
  struct Replicated {
    Count ranks = 1;
    Count numel = 0;  // that train
  };

  void load(const TunedModel& chunk);
  Count own_numel() const;

  const Scenario& scenario_;
  const Megatron& config_;
  DType dtype_;
  std::deque<ModelSpec> specs_;
  std::deque<TunedModel> chunks_;
  Replicated dense_;
  Replicated experts_;
  std::vector<Tensor> buffers_;
  std::vector<Tensor> moments_;
  std::vector<Tensor> stand_ins_;
  Count in_backward_ = 0;  // the chunk
  Holding holding_{[this](References& references) {
    if (!buffers_.empty()) references.add(Holder::megatron_gradients, buffers_.front(), stand_ins_);
    for (std::size_t i = 1; i < buffers_.size(); ++i) references.add(Holder::master_weights, buffers_[i]);
    references.add(Holder::optimizer_state, moments_);
  }};
};

}  // namespace memplan
