#pragma once

#include <vector>

namespace memplan {

// What a rank does in one pass, in units that depend on no device's speed.
struct Work {
  double launches = 0;         // of kernels and collectives
  double module_hooks = 0;     // of ZeRO-3 and FSDP
  double parameter_hooks = 0;  // DeepSpeed fetches a parameter, or takes in its gradient
  double shard_views = 0;      // that ZeRO-3 makes of each rank's part of a parameter
  double dequantizations = 0;
  double dequantized_weights = 0;
  double memory_bytes = 0;  // read and written on the device
  double cached_bytes = 0;  // the same, of tensors that are small enough to stay in its cache
  double matmul_flops = 0;
  double fp32_matmul_flops = 0;
  double attention_flops = 0;
  double collectives = 0;
  double link_bytes = 0;         // the whole of what is gathered or scattered; an all-reduce does both
  double hidden_link_bytes = 0;  // the same, while the device computes
  double node_link_bytes = 0;    // that a rank sends to others of its node, for model parallelism
  double pinned_bytes = 0;       // to and from the host
  double pageable_bytes = 0;
  double nvme_bytes = 0;
  double host_update_bytes = 0;  // of the weights that the CPU steps

  double flops() const { return matmul_flops + fp32_matmul_flops + attention_flops; }
};

struct Pass {
  Work work;
  double times = 1;
  bool runs_model = true;  // and not the optimizer
};

// One optimizer step, once the run has settled.
using StepWork = std::vector<Pass>;

}  // namespace memplan
