#include "simulator/strategies/optimizer.hpp"

namespace memplan {

namespace {

// Whether DeepSpeed's own Adam replaces the Trainer's optimizer.
bool is_deepspeeds(const Job& job) {
  if (!job.deepspeed()) return false;
  return job.deepspeed()->names_optimizer || (job.deepspeed()->optimizer_offload && job.deepspeed()->forces_cpu_adam);
}

Tensor like(const char* op, const Tensor& tensor) {
  return buffer_of_copies(op, Role::optimizer, tensor.copies(), tensor.numel_of_copies(), tensor.dtype(),
                          tensor.is_on_device() ? Place::device : Place::host);
}

// torchao's optim/adam.py, single_param_adam, works on both moments in fp32. What torch.compile makes of it is not
// known, so they are taken to be written out.
void widen_moments(const Tensor& tensor) {
  buffer("moments", Role::optimizer, 2 * tensor.numel(), DType::fp32,
         tensor.is_on_device() ? Place::device : Place::host);
}

// How often a step reads or writes each element, clipping included. A fused kernel reads the weight, its gradient and
// two moments, and writes three of them; foreach goes over them for each of its seven operations.
int accesses_of(OptimizerKind kind) {
  constexpr int kToClip = 3;
  return kToClip + (kind == OptimizerKind::adamw ? 20 : kind == OptimizerKind::sgd ? 3 : 7);
}

}  // namespace

Optimizer::Optimizer(const TunedModel& model, const Job& job)
    : is_deepspeeds_(is_deepspeeds(job)),
      kind_(is_deepspeeds_ ? OptimizerKind::fused_adamw : job.optimizer),
      decays_weights_(job.decays_weights) {
  if (!runtime().behaviour.embeddings_keep_fp32_state) return;
  for (const Embedding* table : model.module().all<Embedding>()) {
    embeddings_.insert(table->own_parameters().front()->tensor.impl().get());
  }
}

// For AdamW this mirrors torch/optim/adam.py: _fused_adam, _multi_tensor_adam, or on the host _single_tensor_adam.
void Optimizer::step(const std::vector<Tensor>& group) {
  for (const Tensor& tensor : group) {
    if (tensor.is_on_device()) {
      runtime().spend(&Work::launches, tensor.copies());
      runtime().spend(&Work::memory_bytes, accesses_of(kind_) * tensor.copies() * tensor.bytes());
    } else {
      runtime().spend(&Work::host_update_bytes, tensor.copies() * tensor.bytes());
    }
  }
  if (kind_ == OptimizerKind::adafactor) return step_adafactor(group);
  for (const Tensor& tensor : group) {
    if (is_new(tensor)) add_state(tensor);
  }
  std::vector<Tensor> temporaries;
  for (const Tensor& tensor : group) {
    if (is_torchao(kind_)) widen_moments(tensor);
    if (kind_ == OptimizerKind::sgd && decays_weights_) temporaries.push_back(like("add", tensor));
    if (kind_ != OptimizerKind::adamw) continue;
    temporaries.push_back(like("sqrt", tensor));
    if (!tensor.is_on_device()) {
      like("div", tensor);  // the host has no foreach kernels
    } else if (runtime().behaviour.foreach_divides_into_copy) {
      temporaries.push_back(like("add", tensor));
    }
  }
}

// Mirrors torch/optim/adam.py, Adam._init_group.
void Optimizer::add_state(const Tensor& tensor) {
  if (kind_ == OptimizerKind::sgd) return;
  if (is_bitsandbytes(kind_)) return add_bitsandbytes_state(tensor);
  if (is_torchao(kind_) && add_torchao_state(tensor)) return;
  if (kind_ == OptimizerKind::fused_adamw && !is_deepspeeds_ && tensor.is_on_device()) {
    constexpr Count kFloatsInBlock = 128;  // Each copy's counter takes a whole block.
    state_.push_back(buffer("step", Role::optimizer, 1 + (tensor.copies() - 1) * kFloatsInBlock, DType::fp32));
  }
  for (const char* moment : {"exp_avg", "exp_avg_sq"}) state_.push_back(like(moment, tensor));
}

// Mirrors bitsandbytes' optim/optimizer.py, Optimizer2State.init_state. Paged state is managed memory, which the driver
// moves to the host when the device needs the room.
void Optimizer::add_bitsandbytes_state(const Tensor& tensor) {
  constexpr Count kFewestQuantized = 4096;
  constexpr Count kFewestPaged = 100'000;
  constexpr Count kValuesPerScale = 256;
  const Count numel = tensor.numel();
  const bool is_8_bit =
      kind_ != OptimizerKind::paged_adamw && numel >= kFewestQuantized && !embeddings_.contains(tensor.impl().get());
  const bool is_paged = kind_ != OptimizerKind::adamw_8bit && numel >= kFewestPaged;
  for (const char* moment : {"exp_avg", "exp_avg_sq"}) {
    state_.push_back(buffer_of_copies(moment, Role::optimizer, tensor.copies(), tensor.numel_of_copies(),
                                      is_8_bit ? DType::int8 : DType::fp32, is_paged ? Place::host : Place::device));
    if (is_8_bit) {
      state_.push_back(
          buffer("absmax", Role::optimizer, tensor.copies() * ceil_div(numel, kValuesPerScale), DType::fp32));
    }
  }
}

// Mirrors torchao's optim/adam.py, _AdamBase._new_buffer. Returns false for a tensor whose moments stay unquantized.
bool Optimizer::add_torchao_state(const Tensor& tensor) {
  constexpr Count kFewestQuantized = 4096;
  const bool is_4_bit = kind_ == OptimizerKind::torchao_adamw_4bit;
  const Count values_per_scale = is_4_bit ? 128 : 256;
  if (tensor.numel() < kFewestQuantized || tensor.numel() % values_per_scale != 0) return false;
  const Count numel = tensor.numel_of_copies();
  const Place place = tensor.is_on_device() ? Place::device : Place::host;
  for (const char* moment : {"exp_avg", "exp_avg_sq"}) {
    state_.push_back(
        buffer_of_copies(moment, Role::optimizer, tensor.copies(), is_4_bit ? numel / 2 : numel, DType::int8, place));
    state_.push_back(buffer("scale", Role::optimizer, numel / values_per_scale, DType::fp32, place));
  }
  return true;
}

// Mirrors transformers' optimization.py, Adafactor.step. It updates one tensor at a time in fp32, and its local
// variables last from one tensor to the next. Only a matrix's state is factored, so ZeRO's flat partitions get none of
// the saving.
void Optimizer::step_adafactor(const std::vector<Tensor>& group) {
  const auto wide = [](const char* op, Count numel) { return buffer(op, Role::optimizer, numel, DType::fp32); };
  Tensor gradient;
  Tensor weights;
  Tensor update;
  for (const Tensor& tensor : group) {
    const Count numel = tensor.numel();
    const Count widened = tensor.dtype() == DType::fp32 ? 0 : numel;
    gradient = {};
    gradient = wide("float", widened);
    if (is_new(tensor)) {
      const bool is_factored = tensor.shape().rank() > 1;
      state_.push_back(wide(
          "exp_avg_sq", tensor.copies() * (is_factored ? numel / tensor.size(-1) + numel / tensor.size(-2) : numel)));
    }
    weights = {};
    weights = wide("float", widened);
    {
      const Tensor squares = wide("pow", numel);
      update = wide("add", numel);
    }
    update = wide("rsqrt", numel);
  }
}

}  // namespace memplan
