#include "simulator/strategies/plain_engine.hpp"

#include <optional>

#include "simulator/operators/autocast.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/strategies/ddp.hpp"
#include "simulator/strategies/matrix_optimizer.hpp"
#include "simulator/strategies/optimizer.hpp"
#include "simulator/strategies/saving.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// accelerate's `convert_outputs_to_fp32` casts every output tensor. In older transformers the KV cache is a tuple of
// tensors, so it is cast too.
ModelOutput widened(ModelOutput output) {
  if (output.logits) output.logits = to(output.logits, DType::fp32);
  for (Tensor& states : output.hidden_states) states = to(states, DType::fp32);
  for (Tensor& states : output.tower_outputs) states = to(states, DType::fp32);
  if (runtime().behaviour.attends_inline) {
    for (Tensor& states : output.kv_cache) states = to(states, DType::fp32);
  }
  return output;
}

// DeepSpeed casts the model instead of using autocast.
class PlainPredictor final : public Predictor {
 public:
  PlainPredictor(const TunedModel& model, const Job& job)
      : model_(model), autocast_(job.deepspeed() ? std::nullopt : job.half_precision) {
    model.load(job.deepspeed() ? job.half_precision : std::nullopt);
  }

  ModelOutput forward(const Batch& batch) override { return run_under_autocast(model_, autocast_, batch); }

 private:
  const TunedModel& model_;
  std::optional<DType> autocast_;
};

// Mirrors what transformers' trainer.py does in Trainer.training_step and Trainer._inner_training_loop.
class PlainEngine final : public Engine {
 public:
  PlainEngine(const TunedModel& model, const Job& job, Count ranks) : model_(model), job_(job), optimizer_(model, job) {
    model.load();
    if (MatrixOptimizer::is_of(job)) matrix_optimizer_.emplace(model, job);
    if (ranks > 1) ddp_.emplace(model, *job.data_parallel());
    for (const Parameters& group : matrix_optimizer_ ? std::vector<Parameters>() : model.optimizer_groups()) {
      std::vector<Tensor>& tensors = groups_.emplace_back();
      for (const Parameter* parameter : group) tensors.push_back(parameter->tensor);
    }
  }

  ModelOutput forward(const Batch& batch) override {
    const bool is_bypassed = runtime().adapters_are_off && job_.recipe.reference_bypasses_ddp;
    if (ddp_ && !is_bypassed) ddp_->before_forward();
    ModelOutput output = run_under_autocast(model_, job_.half_precision, batch);
    const Scoped scope(runtime().scope, {model_.module().loss_scope->id(), Role::logits});
    if (ddp_ && !is_bypassed) ddp_->after_forward(output);
    return output;
  }

  void backward(const Tensor& loss, bool ends_step) override {
    const Scoped hooks(runtime().gradient_hooks, this);
    memplan::backward(loss, empty_like("ones", loss));
    if (ddp_) ddp_->after_backward(ends_step);
  }

  void after_gradient(int parameter) override {
    if (ddp_) ddp_->after_gradient(parameter);
    if (!matrix_optimizer_ || !job_.projection || !job_.projection->steps_in_backward) return;
    Parameter& own = model_.module().parameter(parameter);
    matrix_optimizer_->step({&own});
    own.tensor.set_grad({});
  }

  void step() override {
    if (matrix_optimizer_) matrix_optimizer_->step(model_.trainable());
    for (std::vector<Tensor> group : groups_) {
      std::erase_if(group, [](const Tensor& tensor) { return !tensor.grad(); });
      optimizer_.step(group);
    }
    for (const Parameter* parameter : model_.trainable()) parameter->tensor.set_grad({});
    if (ddp_) ddp_->after_step();
  }

  void save() override { save_weights(model_); }

  // Mirrors Trainer._load_optimizer_and_scheduler. With several ranks, it reads the optimizer's state straight to the
  // device.
  void resume() override {
    if (!ddp_) pass_through_host("resume", 2 * bytes_of(model_.trainable()));
    for (const std::vector<Tensor>& group : groups_) optimizer_.step(group);
  }

 private:
  const TunedModel& model_;
  const Job& job_;
  Optimizer optimizer_;
  std::optional<MatrixOptimizer> matrix_optimizer_;  // in its place
  std::optional<Ddp> ddp_;
  std::vector<std::vector<Tensor>> groups_;
};

}  // namespace

ModelOutput run_under_autocast(const TunedModel& model, std::optional<DType> dtype, const Batch& batch) {
  if (batch.skips_autocast) dtype.reset();
  ModelOutput output;
  const Holding cache(Holder::kv_cache, output.kv_cache);
  {
    const Autocast autocast(dtype);
    output = model(batch);
  }
  const Scoped scope(runtime().scope, {model.module().loss_scope->id(), Role::logits});
  return dtype ? widened(output) : output;
}

std::unique_ptr<Engine> make_plain_engine(const TunedModel& model, const Job& job, Count ranks) {
  return std::make_unique<PlainEngine>(model, job, ranks);
}

std::unique_ptr<Predictor> make_plain_predictor(const TunedModel& model, const Job& job) {
  return std::make_unique<PlainPredictor>(model, job);
}

}  // namespace memplan
