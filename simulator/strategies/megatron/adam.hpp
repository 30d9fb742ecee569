#pragma once

#include <vector>

#include "simulator/strategies/tuned_model.hpp"

namespace memplan {

// One rank's master weights and moments, on the device or on the host. It mirrors megatron/core/optimizer/, and
// Transformer Engine's pytorch/optimizers/fused_adam.py, FusedAdam.
class MegatronAdam {
 public:
  // The rank steps `numel` of the values of these parameters.
  MegatronAdam(const Megatron& config, DType dtype, const Parameters& trainable, Count numel);

  void step();

 private:
  void step_on_host() const;

  const Megatron& config_;
  const AdamState& state_;
  DType dtype_;
  Parameters trainable_;
  Count numel_;
  Count on_host_;
  Count on_device_;
  std::vector<Tensor> masters_;
  std::vector<Tensor> moments_;
  Holding holding_{[this](References& references) {
    references.add(Holder::master_weights, masters_);
    references.add(Holder::optimizer_state, moments_);
  }};
};

}  // namespace memplan
