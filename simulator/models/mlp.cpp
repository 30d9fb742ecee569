#include "simulator/models/mlp.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/fused.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {

GatedMlp::GatedMlp(Module& parent, const std::string& name, const ModuleNames& names, Count width, Count inner_width,
                   bool has_bias, Gating gating)
    : FeedForward(parent, name), gating_(gating) {
  if (names.gate_up != nullptr) {
    gate_ = make<Linear>(names.gate_up, width, 2 * inner_width, has_bias);
  } else {
    gate_ = make<Linear>(names.gate, width, inner_width, has_bias);
    up_ = make<Linear>(names.up, width, inner_width, has_bias);
  }
  down_ = make<Linear>(names.down, inner_width, width, has_bias);
  activation_ = make<Module>("act_fn");
}

Tensor GatedMlp::operator()(const Tensor& x, Collected* /*collected*/) const {
  return call(x, [&](const Tensor& input) {
    if (fused) return fused(input);
    const Linear& gate = *gate_;
    const Linear& down = *down_;
    if (gating_ == Gating::fused) {
      return down(fused_swiglu(up_ == nullptr ? gate(input) : cat({gate(input), (*up_)(input)})));
    }
    if (up_ == nullptr) {
      const std::vector<Tensor> halves = split(gate(input), -1, {down.in_features(), down.in_features()});
      if (gating_ == Gating::liger) return down(liger_silu_mul({halves[0], halves[1]}));
      return down(mul({halves[1], activation_->call(halves[0], silu)}));
    }
    if (gating_ == Gating::liger) return down(liger_silu_mul({gate(input), (*up_)(input)}));
    Tensor gated = activation_->call(gate(input), silu);
    return down(mul({std::move(gated), (*up_)(input)}));
  });
}

UngatedMlp::UngatedMlp(Module& parent, const std::string& name, Count width, Count inner_width)
    : FeedForward(parent, name),
      up_(*this, "up_proj", width, inner_width),
      down_(*this, "down_proj", inner_width, width),
      activation_(*this, "act_fn") {}

Tensor UngatedMlp::operator()(const Tensor& x, Collected* /*collected*/) const {
  return call(x, [&](const Tensor& input) {
    const Tensor activated = activation_.call(up_(input), squared_relu);
    return down_(activated);
  });
}

PlainMlp::PlainMlp(Module& parent, const std::string& name, const std::string& prefix, const Shape& widths,
                   Activation activation)
    : FeedForward(parent, name),
      first_(*this, prefix + '1', widths[0], widths[1], true),
      activation_(*this, "act_fn"),
      second_(*this, prefix + '2', widths[1], widths[2], true),
      kind_(activation) {}

Tensor PlainMlp::operator()(const Tensor& x, Collected* /*collected*/) const {
  return call(x, [&](const Tensor& input) {
    const Tensor activated = activation_.call(first_(input), kind_ == Activation::quick_gelu ? quick_gelu : gelu);
    return second_(activated);
  });
}

}  // namespace memplan
