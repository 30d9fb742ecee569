#pragma once

#include "support/units.hpp"

namespace memplan {

// PyTorch's FSDP, as accelerate sets it up.
struct Fsdp {
  enum class Wrapping { none, by_layer, by_size };
  enum class Prefetch { none, before_gradients, after_gradients };
  // Its own checkpointing, which is not reentrant. Older accelerate has FSDP 2 wrap each module of a layer instead.
  enum class Checkpoints { none, layers, parts_of_layers, layers_and_parts };

  int version = 1;
  Count group = 1;         // the ranks that share one copy of the model
  bool is_hybrid = false;  // that is a node
  bool reshards_after_forward = true;
  bool offloads = false;
  Wrapping wrapping = Wrapping::none;
  bool wraps_experts = false;   // Each layer's block of experts is then a unit.
  bool wraps_layers = true;     // If not, the rest of each layer belongs to the root.
  Count fewest_wrapped = 0;     // parameters, if by size
  bool wraps_adapters = false;  // Under FSDP 2, each of their matrices is then a unit, as it is under FSDP 1.
  Prefetch backward_prefetch = Prefetch::none;
  Checkpoints checkpoints = Checkpoints::none;
  bool prefetches_forward = false;
  bool keeps_original_parameters = true;
  bool broadcasts_weights = true;
  bool loads_on_host = false;     // else the whole model is first put on each device
  bool fills_from_rank0 = false;  // FSDP 2 shards an empty model, and then takes one parameter at a time
  bool saves_whole = true;
  bool is_launched = false;  // by accelerate, whose variables a trainer may look at
};

}  // namespace memplan
