#pragma once

#include <unordered_set>
#include <vector>

#include "simulator/strategies/tuned_model.hpp"

namespace memplan {

// The optimizer that the job gets: DeepSpeed's own Adam (runtime/engine.py,
// DeepSpeedEngine._configure_basic_optimizer), or else the Trainer's (trainer.py, Trainer.create_optimizer).
class Optimizer {
 public:
  Optimizer(const TunedModel& model, const Job& job);

  // Updates one parameter group. A tensor's state is made at its first step, on the device or the host like the tensor.
  void step(const std::vector<Tensor>& group);
  const std::vector<Tensor>& state() const { return state_; }

 private:
  void add_state(const Tensor& tensor);
  void add_bitsandbytes_state(const Tensor& tensor);
  bool add_torchao_state(const Tensor& tensor);
  void step_adafactor(const std::vector<Tensor>& group);
  bool is_new(const Tensor& tensor) { return known_.insert(tensor.impl().get()).second; }

  bool is_deepspeeds_;
  OptimizerKind kind_;
  bool decays_weights_;
  std::unordered_set<const TensorImpl*> known_;
  std::unordered_set<const TensorImpl*> embeddings_;
  std::vector<Tensor> state_;
  Holding holding_{Holder::optimizer_state, state_};
};

}  // namespace memplan
