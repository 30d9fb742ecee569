#include "trainers/llamafactory/megatron_edits.hpp"

#include <nlohmann/json.hpp>

#include "model_specs/job/trainer.hpp"
#include "support/fields.hpp"
#include "trainers/common/megatron.hpp"
#include "trainers/llamafactory/megatron.hpp"

namespace memplan::llamafactory {
namespace {

// Leaves a key alone if it already means that.
void set_key(Sources& sources, const std::string& key, const Json& value, const Json& fallback) {
  const auto additional = sources.others.find(kAdditionalConfigs);
  if (additional != sources.others.end() && Fields(additional->second).mentions(key)) {
    additional->second.erase(key);
    sources.train.set(kAdditionalConfigs, additional->second.root());
  }
  if (value != fallback) {
    sources.train.set(key, value);
  } else if (sources.train.root().value(key, fallback) != fallback) {
    sources.train.erase(key);
  }
}

}  // namespace

void move_to_megatron(Sources& sources, const std::vector<Setting>& switches) {
  if (!asks_for_megatron(sources)) {
    for (const char* key : {"deepspeed", "fsdp", "fsdp_config", "enable_liger_kernel", "use_liger_kernel"}) {
      sources.train.erase(key);
    }
    sources.deepspeed.reset();
    sources.accelerate.reset();
    for (const char* key : {"apply_rope_fusion", "overlap_grad_reduce", "overlap_param_gather"}) {
      sources.train.set(key, true);
    }
  }
  sources.environment["USE_MCA"] = "1";
  for (const Setting setting : switches) {
    const bool is_flag = setting != Setting::expert_dispatcher;
    set_key(sources, sources.trainer->key_of(setting), is_flag ? Json(true) : Json("alltoall"),
            is_flag ? Json(false) : Json());
  }
}

void set_layout(Sources& sources, const ParallelLayout& layout) {
  sources.environment["USE_MCA"] = "1";  // A plain layout leaves no key that asks for Megatron.
  for (const auto& [name, value, is_flag] : keys_of_layout(layout)) {
    set_key(sources, name, is_flag ? Json(value == 1) : Json(value), is_flag ? Json(false) : Json(1));
  }
  for (const char* key :
       {"expert_tensor_parallel_size", "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"}) {
    set_key(sources, key, {}, {});
  }
}

void set_recomputation(Sources& sources, bool recomputes) {
  set_key(sources, "recompute_granularity", recomputes ? Json("full") : Json(), {});
  for (const char* key : {"recompute_method", "recompute_num_layers"}) set_key(sources, key, {}, {});
}

void set_megatron_batch(Sources& sources, const Settings::Batch& batch) {
  sources.train.set("per_device_train_batch_size", batch.micro_batch);
  set_key(sources, "gradient_accumulation_steps", batch.accumulation, 1);
}

}  // namespace memplan::llamafactory
