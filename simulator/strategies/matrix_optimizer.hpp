#pragma once

#include <unordered_map>
#include <unordered_set>

#include "simulator/strategies/tuned_model.hpp"

namespace memplan {

// The optimizers that treat a weight as a matrix, and so need it whole: Muon, GaLore and APOLLO. Each goes through the
// weights in a Python loop, whose variables last from one weight to the next.
class MatrixOptimizer {
 public:
  static bool is_of(const Job& job) { return job.projection || job.optimizer == OptimizerKind::muon; }

  MatrixOptimizer(const TunedModel& model, const Job& job);

  void step(Parameters parameters);

 private:
  struct Variables {
    Tensor gradient;
    Tensor denominator;
    Tensor update;
  };

  void step_muon(const Parameter& parameter, Variables& variables);
  void step_projected(const Parameter& parameter, Variables& variables);
  Tensor project(const Parameter& parameter);
  void add_moments(const Parameter& parameter, int moments, Count numel);

  const Job& job_;
  std::unordered_set<const Parameter*> matrices_;
  std::unordered_set<const Parameter*> known_;
  std::unordered_map<const Parameter*, std::size_t> projectors_;  // the place of each in `state_`
  std::vector<Tensor> state_;
  Holding holding_{Holder::optimizer_state, state_};
};

}  // namespace memplan
