#pragma once

#include <functional>

#include "simulator/tensors/tensor.hpp"

// Parts of a pass through experts whose weights are stacked in one tensor.

namespace memplan {

// Puts another tensor in the place of a weight for one pass, as torch.nn.utils.parametrize does.
class WeightAdapter {
 public:
  virtual ~WeightAdapter() = default;
  // The function makes the adapted weight, and holds what it needs for that.
  virtual std::function<Tensor()> activate(const std::function<Tensor()>& base) const = 0;
};

// A weight during one pass. The adapted one is made at its first use, and held to the end.
class WeightInUse {
 public:
  WeightInUse(const std::function<Tensor()>& base, const WeightAdapter* adapter);
  const Tensor& get();

 private:
  std::function<Tensor()> make_;
  Tensor weight_;
};

// These mirror transformers' integrations/moe.py, _unsort and _weighted_sum. `copies` has a row for each of the
// `scores`, which are [tokens, experts of a token].
Tensor unsorted(const Tensor& copies, const Tensor& order);
Tensor weighted_sum(const Tensor& copies, const Tensor& scores);

}  // namespace memplan
