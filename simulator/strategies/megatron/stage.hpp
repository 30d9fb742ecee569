#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "simulator/strategies/megatron/adam.hpp"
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
  void step() { adam_->step(); }
  void save() const;

 private:
  // Parameters that several ranks hold alike. The experts have fewer such replicas than the rest of the model.
  struct Replicated {
    Count ranks = 1;
    Count numel = 0;  // that train
  };

  void load(const TunedModel& chunk);
  Count own_numel() const;
  void export_weights() const;

  const Scenario& scenario_;
  const Megatron& config_;
  DType dtype_;
  Job checkpointed_;  // the job with a checkpoint around each block, which the stage then narrows
  std::deque<ModelSpec> specs_;
  std::deque<TunedModel> chunks_;
  Replicated dense_;
  Replicated experts_;
  Tensor gradients_;
  std::optional<MegatronAdam> adam_;
  std::vector<Tensor> stand_ins_;
  Count in_backward_ = 0;  // the chunk
  Holding holding_{
      [this](References& references) { references.add(Holder::megatron_gradients, gradients_, stand_ins_); }};
};

}  // namespace memplan
