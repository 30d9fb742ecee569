#pragma once

#include <vector>

#include "simulator/strategies/optimizer.hpp"
#include "simulator/strategies/zero/shards.hpp"

namespace memplan {

// ZeRO-3's optimizer: it packs the trainable shards together, and steps on them one sub-group at a time.
// The functions that its methods name are those of runtime/zero/stage3.py, DeepSpeedZeroOptimizer_Stage3.
class ShardedOptimizer {
 public:
  ShardedOptimizer(const TunedModel& model, const Job& job, const DeepSpeed& config, Shards& shards);

  void step();
  void save() const;
  void resume();

 private:
  struct SubGroup {
    DType dtype = DType::fp32;
    Parameters parameters;
    Count numel = 0;  // of the shards
    Tensor master;
    bool is_swapped = false;
  };

  void return_weights(const SubGroup& sub_group);
  std::vector<SubGroup> split(const Parameters& group) const;
  void pack_on_device(const Parameters& parameters, DType dtype);
  void pack_on_host(std::vector<SubGroup>& sub_groups, Count& room);
  void make_masters();
  void make_gradients();

  const DeepSpeed& config_;
  Shards& shards_;
  Optimizer optimizer_;
  std::vector<SubGroup> sub_groups_;
  Count largest_ = 0;
  bool swaps_parameters_ = false;
  std::vector<Tensor> kept_;
  Tensor pieces_;
  Holding holding_{[this](References& references) {
    for (const SubGroup& sub_group : sub_groups_) references.add(Holder::master_weights, sub_group.master);
  }};
};

}  // namespace memplan
