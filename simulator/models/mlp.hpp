#pragma once

#include <functional>

#include "simulator/models/layer_parts.hpp"
#include "simulator/models/layers.hpp"

namespace memplan {

enum class Gating { plain, liger, fused };

inline Gating gating_of(const ModelSpec& spec, bool uses_liger) {
  return spec.fused.swiglu ? Gating::fused : uses_liger ? Gating::liger : Gating::plain;
}

class GatedMlp final : public FeedForward {
 public:
  GatedMlp(Module& parent, const std::string& name, const ModuleNames& names, Count width, Count inner_width,
           bool has_bias, Gating gating);
  Tensor operator()(const Tensor& x, Collected* collected) const override;

  std::function<Tensor(const Tensor& x)> fused;  // Runs in place of its layers, if set.

 private:
  Linear* gate_ = nullptr;  // and up, where they are one
  Linear* up_ = nullptr;
  Linear* down_ = nullptr;
  Module* activation_ = nullptr;
  Gating gating_;
};

// modeling_nemotron_h.py, NemotronHMLP.
class UngatedMlp final : public FeedForward {
 public:
  UngatedMlp(Module& parent, const std::string& name, Count width, Count inner_width);

  Tensor operator()(const Tensor& x, Collected* collected) const override;

 private:
  Linear up_;
  Linear down_;
  Module activation_;
};

class PlainMlp final : public FeedForward {
 public:
  PlainMlp(Module& parent, const std::string& name, const std::string& prefix, const Shape& widths,
           Activation activation);
  Tensor operator()(const Tensor& x, Collected* collected) const override;

 private:
  Linear first_;
  Module activation_;
  Linear second_;
  Activation kind_;
};

}  // namespace memplan
