#pragma once

#include "simulator/strategies/zero/shards.hpp"

namespace memplan {

// The model as it is built and loaded under `zero.Init`. Each module is whole on the device for a moment when it is
// built (runtime/zero/partition_parameters.py, Init._post_init_method), and again when its weights are read
// (transformers' integrations/deepspeed.py, _load_state_dict_into_zero3_model). A quantized model does without
// `zero.Init`, and is loaded whole before it is partitioned.
class LoadedShards : public Shards {
 public:
  LoadedShards(const TunedModel& model, const DeepSpeed& config, DType dtype, Count ranks);

  // Gathers the parameters and partitions them again, as `with GatheredParameters(...)` does.
  void visit(const Parameters& parameters);

 private:
  void load_partitioned(const TunedModel& model, DType dtype);
  Tensor build(const Parameter& like, DType dtype) const;
  void build_untied(const Parameter& like, DType dtype) const;

  DType checkpoint_dtype_;
  bool passes_through_fp32_;
  Tensor swap_buffers_;
};

}  // namespace memplan
