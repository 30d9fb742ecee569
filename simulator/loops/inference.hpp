#pragma once

#include <memory>

#include "model_specs/job/scenario.hpp"
#include "simulator/data/workload.hpp"
#include "simulator/strategies/tuned_model.hpp"

namespace memplan {

// The prefill of a batch that is as long as its answers will make it. The tokens that are generated each need less.
void generate(Predictor& predictor, const ModelSpec& model, Batch batch);

// A job that trains nothing. It holds the model for as long as it lives.
class Inference {
 public:
  Inference(const Scenario& scenario, const Workload& workload);

 private:
  ModelSpec spec_;
  TunedModel model_;
  std::unique_ptr<Predictor> predictor_;
};

}  // namespace memplan
