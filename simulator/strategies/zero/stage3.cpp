#include <algorithm>
#include <optional>

#include "simulator/strategies/saving.hpp"
#include "simulator/strategies/zero/coordinator.hpp"
#include "simulator/strategies/zero/loaded_shards.hpp"
#include "simulator/strategies/zero/sharded_gradients.hpp"
#include "simulator/strategies/zero/sharded_optimizer.hpp"
#include "simulator/strategies/zero/stages.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

DType dtype_of_shards(const Job& job, const DeepSpeed& config) {
  return config.builds_in_fp32 ? DType::fp32 : job.half_precision.value_or(DType::fp32);
}

// A block of experts is a leaf if DeepSpeed lists its class, or if the trainer marks it in the model that trains.
void unmark_leaves_unless(bool trainer_marks, const TunedModel& model) {
  if (trainer_marks || runtime().behaviour.lists_experts_as_leaves) return;
  for (Module* module : model.module().modules()) module->is_leaf = false;
}

// A reference model, which gets ZeRO-3's hooks and no optimizer (runtime/zero/parameter_offload.py,
// DeepSpeedZeRoOffload). No `auto` is resolved for it, so DeepSpeed's own defaults hold.
class Zero3Predictor final : public Predictor {
 public:
  Zero3Predictor(const TunedModel& model, const Job& job, const DeepSpeed& config, Count ranks)
      : model_(model),
        config_(with_defaults(config)),
        shards_(model, config_, dtype_of_shards(job, config_), ranks),
        coordinator_(model, config_, shards_) {
    unmark_leaves_unless(false, model);
  }

  ModelOutput forward(const Batch& batch) override {
    const Scoped hooks(runtime().module_hooks, &coordinator_);
    coordinator_.start_forward();
    return model_(batch);
  }

 private:
  static DeepSpeed with_defaults(DeepSpeed config) {
    config.prefetch_bucket = config.reference_prefetch_bucket;
    config.persistence_threshold = config.reference_persistence_threshold;
    config.builds_in_fp32 |= std::exchange(config.passes_through_fp32, false);  // Only what trains is narrowed.
    return config;
  }

  const TunedModel& model_;
  DeepSpeed config_;
  LoadedShards shards_;
  Coordinator coordinator_;
};

// Mirrors runtime/zero/stage3.py, DeepSpeedZeroOptimizer_Stage3.
class Zero3 final : public Engine {
 public:
  Zero3(const TunedModel& model, const Job& job, const DeepSpeed& config, Count ranks)
      : model_(model),
        job_(job),
        config_(config),
        shards_(model, config, config.offloads_in_fp32 ? DType::fp32 : dtype_of_shards(job, config), ranks),
        coordinator_(model, config, shards_),
        evaluation_coordinator_(model, config, shards_),
        optimizer_(model, job, config, shards_),
        gradients_(model, job, config, shards_, ranks),
        is_in_leaf_(model.all().size()) {
    for (Parameter* parameter : model.trainable()) shards_.visit({parameter});  // to hook its gradient
    runtime().zero3_linear =
        runtime().behaviour.stage3_always_swaps_linear || !model.module().spec().quantization.packs();
    unmark_leaves_unless(job.recipe.marks_experts_as_leaves, model);
    for (const Module* module : model.module().modules()) {
      if (!module->is_leaf) continue;
      for (const Parameter* parameter : module->parameters()) is_in_leaf_[parameter->index()] = true;
    }
    coordinator_.after_leaf_backward = [this] { add_leaf_gradients(); };
  }

  ModelOutput forward(const Batch& batch) override {
    const bool is_apart = !runtime().training && runtime().behaviour.evaluation_has_own_trace;
    Coordinator& coordinator = is_apart ? evaluation_coordinator_ : coordinator_;
    const Scoped hooks(runtime().module_hooks, &coordinator);
    coordinator.start_forward();
    return model_(batch);
  }

  void backward(const Tensor& loss, bool ends_step) override {
    const Scoped module_hooks(runtime().module_hooks, &coordinator_);
    const Scoped gradient_hooks(runtime().gradient_hooks, this);
    ends_step_ = ends_step;
    memplan::backward(loss, empty_like("ones", loss));
    if (runtime().behaviour.stage3_counts_leaf_inputs) ready_in_leaf_.clear();
    add_leaf_gradients();
    gradients_.finish(ends_step);
    coordinator_.finish_backward();
  }

  // The hooks of create_reduce_and_remove_grad_hooks.
  void after_gradient(int parameter) override {
    Parameter& ready = model_.module().parameter(parameter);
    if (is_in_leaf_[parameter]) {
      ready_in_leaf_.push_back(&ready);
    } else {
      gradients_.add(ready, ends_step_);
    }
  }

  // Mirrors DeepSpeedZeroOptimizer_Stage3.step, whose _post_step gathers the persistent parameters again.
  void step() override {
    coordinator_.release_all();
    if (job_.half_precision == DType::fp16 && runtime().behaviour.stage3_overflow_check_copies) {
      gradients_.check_for_overflow();
    }
    optimizer_.step();
    shards_.gather(coordinator_.persistent());
    for (const Parameter* parameter : model_.trainable()) parameter->tensor.set_grad({});  // the engine's `zero_grad`
  }

  // The save lies between checkpoint_event_prologue and checkpoint_event_epilogue. The Trainer leaves the frozen
  // weights out only for a PEFT model, and a value head's wrapper hides that (transformers' trainer.py,
  // Trainer.save_model).
  void save() override {
    coordinator_.release_all();
    const bool spares_frozen =
        model_.has_adapters() && !model_.has_value_head() && !runtime().behaviour.saving_gathers_frozen_weights;
    if (config_.gathers_at_save || spares_frozen) {
      for (const Module* module : model_.module().modules()) shards_.visit(module->own_parameters());
      runtime().recording.host_bytes_of_saver = bytes_of(spares_frozen ? model_.trainable() : model_.all());
    } else if (!config_.parameter_offload) {
      const Count frozen = shards_.shard_numel(model_.all()) - shards_.shard_numel(model_.trainable());
      pass_through_host("frozen shards", frozen * size_of(model_.base().front()->tensor.dtype()));
    }
    if (job_.saves_optimizer || !config_.gathers_at_save) optimizer_.save();
    shards_.gather(coordinator_.persistent());
  }

  void resume() override { optimizer_.resume(); }

 private:
  // A leaf module's gradients are reduced together, once its whole backward pass is over.
  void add_leaf_gradients() {
    std::ranges::sort(ready_in_leaf_, {}, &Parameter::index);
    for (Parameter* parameter : std::exchange(ready_in_leaf_, {})) gradients_.add(*parameter, ends_step_);
  }

  const TunedModel& model_;
  const Job& job_;
  const DeepSpeed& config_;
  LoadedShards shards_;
  Coordinator coordinator_;
  Coordinator evaluation_coordinator_;
  ShardedOptimizer optimizer_;
  ShardedGradients gradients_;
  std::vector<bool> is_in_leaf_;  // by parameter index
  Parameters ready_in_leaf_;
  bool ends_step_ = false;
};

}  // namespace

std::unique_ptr<Engine> make_zero3(const TunedModel& model, const Job& job, const DeepSpeed& config, Count ranks) {
  return std::make_unique<Zero3>(model, job, config, ranks);
}

std::unique_ptr<Predictor> make_zero3_predictor(const TunedModel& model, const Job& job, const DeepSpeed& config,
                                                Count ranks) {
  return std::make_unique<Zero3Predictor>(model, job, config, ranks);
}

}  // namespace memplan
