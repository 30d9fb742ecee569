#include "simulator/strategies/zero/common.hpp"

#include <algorithm>

#include "simulator/strategies/saving.hpp"

namespace memplan {

std::map<DType, Parameters> by_dtype(const Parameters& parameters) {
  std::map<DType, Parameters> found;
  for (Parameter* parameter : parameters) found[parameter->tensor.dtype()].push_back(parameter);
  return found;
}

Tensor converted(Count numel, DType from, DType to, Role role) {
  return from == to ? Tensor() : buffer("to", role, numel, to);
}

Tensor host_buffer(const char* op, Role role, Count numel, DType dtype, bool pins) {
  const Tensor pageable = buffer(op, role, numel, dtype, Place::host);
  return pins ? buffer(op, role, numel, dtype, Place::pinned) : pageable;
}

Count buckets_filled(const Parameters& waiting, Count bucket) {
  const Parameter& first = *waiting.front();
  return ceil_div(first.copies(), std::max<Count>(bucket / first.numel_of_one(), 1));
}

void all_reduce_in_chunks(const std::vector<Count>& sizes, Count limit, DType dtype, DType sent) {
  Count numel = 0;
  Count members = 0;
  for (const Count& size : sizes) {
    numel += size;
    ++members;
    if (numel <= limit && &size != &sizes.back()) continue;
    const Tensor flat = members > 1 ? buffer("flatten", Role::communication, numel, dtype) : Tensor();
    converted(numel, dtype, sent, Role::communication);
    numel = members = 0;
  }
}

// Mirrors runtime/engine.py, DeepSpeedEngine._configure_distributed_model.
ReplicatedEngine::ReplicatedEngine(const TunedModel& model, const Job& job, const DeepSpeed& config)
    : model_(model), job_(job), config_(config), dtype_(job.half_precision.value_or(DType::fp32)) {
  model.load(job.half_precision);
}

Tensor ReplicatedEngine::make_master(Count numel) const {
  const Tensor clone = buffer("clone", Role::optimizer, numel, dtype_);
  return dtype_ == DType::fp32 ? clone : buffer("master weights", Role::optimizer, numel, DType::fp32);
}

void ReplicatedEngine::drop_gradients() const {
  for (const Parameter* parameter : model_.trainable()) parameter->tensor.set_grad({});
}

// accelerate clones the whole state dict to the host on every rank, though only rank 0 writes it (accelerator.py,
// Accelerator.get_state_dict).
void ReplicatedEngine::save_with(const std::vector<Tensor>& masters, const std::vector<Tensor>& moments) const {
  pass_through_host("state_dict", bytes_of(model_.all()));
  if (!job_.saves_optimizer) return;
  save_tensors(masters);
  save_tensors(moments);
}

// Each rank reads the weights, and then its masters with their two moments.
void ReplicatedEngine::resume_with(const std::vector<Tensor>& masters) const {
  pass_through_host("resume", bytes_of(model_.saved()));
  Bytes state = 0;
  for (const Tensor& master : masters) state += 3 * master.copies() * master.bytes();
  pass_through_host("resume", state);
}

}  // namespace memplan
