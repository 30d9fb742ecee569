#pragma once

#include <memory>

#include "model_specs/job/scenario.hpp"
#include "simulator/strategies/tuned_model.hpp"

namespace memplan {

// What the Trainer drives: plain PyTorch, FSDP or DeepSpeed. Making one loads the model and sets up its optimizer.
class Engine : public Predictor, public Hooks {
 public:
  // The Trainer calls the model's `no_sync` before each micro-step that does not end a step.
  virtual void enter_no_sync() {}
  virtual void backward(const Tensor& loss, bool ends_step) = 0;
  virtual void step() = 0;
  virtual void save() = 0;
  virtual void resume() = 0;
};

std::unique_ptr<Engine> make_engine(const TunedModel& model, const Scenario& scenario, Count rank);

// For a model that does not train: a reference model, or one that chats.
std::unique_ptr<Predictor> make_predictor(const TunedModel& model, const Job& job, Count ranks);

}  // namespace memplan
