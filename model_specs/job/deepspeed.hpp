#pragma once

#include "support/units.hpp"

namespace memplan {

struct Offload {
  enum class Target { none, cpu, nvme };

  Target target = Target::none;
  bool pins_memory = false;
  Count buffer_count = 0;  // the rest are for NVMe
  Count buffer_size = 0;
  Count max_in_cpu = 0;

  explicit operator bool() const { return target != Target::none; }
  bool to_nvme() const { return target == Target::nvme; }
};

// A DeepSpeed config with every `auto` resolved. Sizes count elements, as DeepSpeed's do.
struct DeepSpeed {
  int stage = 0;
  Count tensor_ranks = 1;  // AutoTP
  Offload optimizer_offload;
  Offload parameter_offload;
  bool names_optimizer = false;  // so DeepSpeed's Adam runs in place of the Trainer's
  bool forces_cpu_adam = true;   // so it does when the optimizer is offloaded
  bool overlaps_communication = false;
  bool has_contiguous_gradients = true;
  bool reduces_scattered = true;
  bool deals_round_robin = false;
  bool builds_in_fp32 = false;       // ZeRO-3 then keeps the weights, and computes, in fp32 whatever the precision is.
  bool passes_through_fp32 = false;  // It builds each weight in fp32 too, and narrows the shards before it trains.
  bool offloads_in_fp32 = false;     // The model that trains ends up as with `builds_in_fp32`, but not a reference.
  bool gathers_at_save = false;
  Count reduce_bucket = 0;
  Count sub_group = 0;
  Count prefetch_bucket = 0;
  Count persistence_threshold = 0;
  Count model_persistence_threshold = 0;
  Count reference_prefetch_bucket = 0;  // these two are for a reference model
  Count reference_persistence_threshold = 0;
  Count max_live = 0;
  Count max_reuse_distance = 0;
};

}  // namespace memplan
