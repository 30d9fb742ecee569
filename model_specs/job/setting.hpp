#pragma once

#include <string>

#include "support/errors.hpp"

namespace memplan {

// A thing that a user sets. `Trainer::key_of` gives its name in the user's own documents.
enum class Setting {
  // The job.
  model,
  objective,
  tuning,
  quantization,
  optimizer,
  lora_targets,
  whole_modules,
  frozen_language_model,
  trained_layers,
  trained_modules,
  trained_extra_modules,
  // Its batches.
  cutoff,
  packing,
  micro_batch,
  accumulation,
  eval_batch,
  dropped_last_batch,
  epochs,
  steps,
  image_size,
  // What runs beside its steps.
  preprocessing_workers,
  loader_workers,
  eval_accumulation,
  collective_timeout,
  // Its kernels and memory.
  attention,
  liger,
  checkpointing,
  offloaded_checkpoints,
  reentrant_checkpoints,
  allocator,
  // DeepSpeed.
  deepspeed,
  zero_stage,
  optimizer_offload,
  pinned_offload,
  nvme_buffer,
  reduce_bucket,
  prefetch_bucket,
  max_live,
  max_reuse_distance,
  sub_group,
  gathered_save,
  // FSDP.
  fsdp,
  fsdp_host_loading,
  // Megatron.
  megatron,
  tensor_parallel,
  pipeline_parallel,
  pipeline_chunks,
  expert_parallel,
  expert_tensor_parallel,
  distributed_optimizer,
  fused_activation,
  grouped_experts,
  expert_dispatcher,
};

// A wrong value that shows only once the model is built. Whoever knows the trainer puts the key before the message.
class SettingError : public InputError {
 public:
  SettingError(Setting setting, const std::string& cause_and_fix) : InputError(cause_and_fix), setting_(setting) {}

  Setting setting() const { return setting_; }

 private:
  Setting setting_;
};

}  // namespace memplan
