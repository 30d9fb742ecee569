#include "simulator/operators/autocast.hpp"

#include "simulator/operators/views.hpp"
#include "simulator/tensors/runtime.hpp"

namespace memplan {

Autocast::Autocast(std::optional<DType> dtype) : outer_(std::exchange(runtime().autocast, dtype)) {}

Autocast::~Autocast() {
  Runtime& state = runtime();
  state.autocast = outer_;
  if (outer_) return;
  for (const Tensor& weight : state.autocast_weights) weight.impl()->autocast_copy = {};
  state.autocast_weights.clear();
}

Tensor autocast_down(const Tensor& tensor) {
  Runtime& state = runtime();
  if (!state.autocast || !tensor || tensor.dtype() == *state.autocast) return tensor;
  TensorImpl* impl = tensor.impl().get();
  if (impl->parameter < 0) return to(tensor, *state.autocast);
  if (impl->autocast_copy) return Tensor(impl->autocast_copy);

  // A later pass with gradients may use the same copy (aten/src/ATen/autocast_mode.cpp, cached_cast).
  const bool is_cached = impl->requires_grad && impl->dtype == DType::fp32;
  const Scoped with_grad(state.grad_enabled, state.grad_enabled || is_cached);
  Tensor copy = to(tensor, *state.autocast);
  copy.set_role(Role::weights);
  if (is_cached) {
    impl->autocast_copy = copy.impl();
    state.autocast_weights.push_back(tensor);
  }
  return copy;
}

Tensor autocast_up(const Tensor& tensor) { return runtime().autocast ? to(tensor, DType::fp32) : tensor; }

}  // namespace memplan
