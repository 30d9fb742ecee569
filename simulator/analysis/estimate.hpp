#pragma once

#include "model_specs/job/scenario.hpp"
#include "simulator/analysis/step_time.hpp"

namespace memplan {

// A job's step time, and lower bounds on its tensors, at a small part of the cost of simulating it.
struct Estimate {
  double step_seconds = 0;
  Bytes resident = 0;
  Bytes training_peak = 0;
  Bytes eval_peak = 0;
  Bytes host = 0;  // of a node
  Count trainable_parameters = 0;
  Bytes weights = 0;      // of `resident`
  Bytes held = 0;         // frozen weights that ZeRO-3 still has gathered as the backward pass ends
  Bytes activations = 0;  // at the training peak
  StepParts parts;

  Bytes peak() const { return training_peak > eval_peak ? training_peak : eval_peak; }
};

// Records the model with only its first few layers, and with a few more, and carries the difference on to all of them.
Estimate estimate(const Scenario& scenario);

}  // namespace memplan
