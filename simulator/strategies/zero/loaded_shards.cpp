#include "simulator/strategies/zero/loaded_shards.hpp"

namespace memplan {

LoadedShards::LoadedShards(const TunedModel& model, const DeepSpeed& config, DType dtype, Count ranks)
    : Shards(model, config, ranks),
      checkpoint_dtype_(model.base().front()->tensor.dtype()),
      passes_through_fp32_(config.passes_through_fp32) {
  if (const Offload& offload = config.parameter_offload; offload.to_nvme()) {
    swap_buffers_ =
        buffer("swap buffers", Role::weights, offload.buffer_count * offload.buffer_size, dtype, Place::host);
  }
  const bool is_packed = model.module().spec().quantization.packs();
  if (is_packed) {
    model.load();
  } else {
    load_partitioned(model, dtype);
    TunedModel::end_loading();
  }
  if (is_packed || runtime().behaviour.stage3_casts_adapters) {
    model.cast(config.builds_in_fp32 ? model.half_precision().value_or(dtype) : dtype);
  } else if (config.parameter_offload) {
    // Offloaded shards that train are moved into one buffer, of the engine's dtype or, in DeepSpeed 0.19, of the first
    // one's (runtime/zero/stage3.py, _create_param_groups_fp16_flat_cpu_memory).
    const bool follows_first = !runtime().behaviour.stage3_reduces_in_own_dtype && !model.trainable().empty();
    model.cast_trainable(follows_first ? model.trainable().front()->tensor.dtype() : dtype);
  }
  for (const Parameter* parameter : model.all()) partition(*parameter);
}

void LoadedShards::visit(const Parameters& parameters) {
  gather(parameters);
  for (const Parameter* parameter : parameters) partition(*parameter);
}

void LoadedShards::load_partitioned(const TunedModel& model, DType dtype) {
  const bool is_widened = model.module().spec().quantization.method == Quantization::Method::dequantized;
  const Tensor on_host = buffer("weights", Role::weights, is_widened ? numel_of(model.base()) : 0, dtype, Place::host);
  model.load_buffers();
  for (const Parameter* parameter : model.base()) {
    parameter->tensor.set_data(build(*parameter, dtype));
    partition(*parameter);
  }
  for (const Module* module : model.module().modules()) {
    Parameters loaded = module->own_parameters();
    std::erase_if(loaded, [&](const Parameter* parameter) { return !shard(*parameter); });
    if (!loaded.empty() && loaded.front()->owner != module->id()) build_untied(*loaded.front(), dtype);
    visit(loaded);
  }
  model.load_adapters();
  if (!model.recipe().gathers_to_count) return;
  for (Parameter* parameter : model.base()) visit({parameter});
}

// A weight is made in the checkpoint's dtype, and then cast.
Tensor LoadedShards::build(const Parameter& like, DType dtype) const {
  const Tensor first = temporary_for(like, "weight", Role::weights, like.numel_of_one(), checkpoint_dtype_);
  if (passes_through_fp32_) temporary_for(like, "weight", Role::weights, like.numel_of_one(), DType::fp32);
  return dtype == checkpoint_dtype_ ? first : temporary_for(like, "weight", Role::weights, like.numel_of_one(), dtype);
}

// A tied head is first built with a weight of its own.
void LoadedShards::build_untied(const Parameter& like, DType dtype) const {
  const Tensor weight = build(like, dtype);
  if (shard(like).is_on_device()) buffer("shard", Role::weights, shard_numel(like), dtype);
}

}  // namespace memplan
