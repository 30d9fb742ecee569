#include "simulator/strategies/optimizer.hpp"
#include "simulator/strategies/zero/common.hpp"
#include "simulator/strategies/zero/stages.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

// Nothing is partitioned. In 16 bits there are fp32 masters: one for each parameter (runtime/fp16/unfused_optimizer.py,
// FP16_UnfusedOptimizer), or, with DeepSpeed's own Adam, one for each group (fused_optimizer.py, FP16_Optimizer).
class Zero0 final : public ReplicatedEngine {
 public:
  Zero0(const TunedModel& model, const Job& job, const DeepSpeed& config)
      : ReplicatedEngine(model, job, config), optimizer_(model, job), groups_(model.optimizer_groups()) {
    for (const Parameters& group : groups_) masters_.push_back(make_masters(group));
    if (dtype_ != DType::fp32) step_on_zeros();
  }

  void backward(const Tensor& loss, bool ends_step) override {
    memplan::backward(loss, empty_like("ones", loss));
    if (ends_step) reduce_gradients();
  }

  void step() override {
    std::vector<Tensor> wide_gradients;
    if (dtype_ != DType::fp32) {
      for (const Parameter* parameter : model_.trainable()) widened(*parameter);  // the check for overflow
      for (const Parameters& group : groups_) widen_gradients(group, wide_gradients);
    }
    update();
    wide_gradients.clear();
    drop_gradients();
  }

  void save() override { save_with(all_masters(), optimizer_.state()); }
  void resume() override { resume_with(all_masters()); }

 private:
  bool is_flat() const { return config_.names_optimizer; }

  static Tensor widened(const Parameter& parameter) {
    return buffer_for(parameter, "float", Role::gradients, parameter.numel(), DType::fp32);
  }

  std::vector<Tensor> make_masters(const Parameters& group) const {
    std::vector<Tensor> tensors;
    if (dtype_ == DType::fp32 || !is_flat()) {
      for (const Parameter* parameter : group) {
        tensors.push_back(dtype_ == DType::fp32 ? parameter->tensor
                                                : make_master(parameter->numel()).alias(parameter->tensor.shape()));
        tensors.back().impl()->copies = parameter->tensor.impl()->copies;
      }
      return tensors;
    }
    for (const Parameter* parameter : group) {
      tensors.push_back(buffer("clone", Role::weights, parameter->numel(), dtype_));
    }
    const Tensor flat = buffer("flat weights", Role::weights, numel_of(group), dtype_);
    tensors.clear();
    for (const Parameter* parameter : group) parameter->tensor.set_data(flat);
    return {make_master(flat.numel())};
  }

  std::vector<Tensor> all_masters() const {
    std::vector<Tensor> all;
    for (const std::vector<Tensor>& group : masters_) all.insert(all.end(), group.begin(), group.end());
    return all;
  }

  // Both classes' initialize_optimizer_states, which steps on zero gradients to make the optimizer allocate its state.
  void step_on_zeros() {
    std::vector<Tensor> zeros;
    if (!is_flat()) {
      for (const Parameter* parameter : model_.trainable()) {
        zeros.push_back(buffer("zeros", Role::gradients, parameter->numel(), dtype_));
      }
    }
    for (const Tensor& master : all_masters()) {
      zeros.push_back(buffer("zeros", Role::gradients, master.numel_of_copies(), DType::fp32));
    }
    update();
  }

  // Mirrors runtime/engine.py, DeepSpeedEngine.buffered_allreduce_fallback.
  void reduce_gradients() const {
    std::vector<Count> sizes;
    for (const Parameter* parameter : model_.trainable()) {
      if (!parameter->tensor.grad()) {
        parameter->tensor.set_grad(buffer_for(*parameter, "zeros", Role::gradients, parameter->numel(), dtype_));
      }
      sizes.push_back(parameter->numel());
    }
    all_reduce(numel_of(model_.trainable()) * size_of(dtype_));
    all_reduce_in_chunks(sizes, kStage0Chunk, dtype_, dtype_);
  }

  void widen_gradients(const Parameters& group, std::vector<Tensor>& kept) const {
    std::vector<Tensor> pieces;
    for (const Parameter* parameter : group) (is_flat() ? pieces : kept).push_back(widened(*parameter));
    if (!is_flat()) return;
    kept.push_back(buffer("flatten", Role::gradients, numel_of(group), DType::fp32));
    for (const Parameter* parameter : group) parameter->tensor.set_grad({});
  }

  void update() {
    for (const std::vector<Tensor>& group : masters_) optimizer_.step(group);
  }

  Optimizer optimizer_;
  std::vector<Parameters> groups_;
  std::vector<std::vector<Tensor>> masters_;
  Holding holding_{[this](References& references) {
    if (dtype_ != DType::fp32) references.add(Holder::master_weights, masters_);
  }};
};

}  // namespace

std::unique_ptr<Engine> make_zero0(const TunedModel& model, const Job& job, const DeepSpeed& config) {
  return std::make_unique<Zero0>(model, job, config);
}

}  // namespace memplan
