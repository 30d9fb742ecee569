#include "trainers/swift/megatron/edits.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "model_specs/job/trainer.hpp"
#include "trainers/swift/megatron/defaults.hpp"
#include "trainers/swift/megatron/job.hpp"
#include "trainers/swift/megatron/layout.hpp"

namespace memplan::swift::megatron {
namespace {

// Leaves a key alone if it already means that.
void set_key(Document& train, const std::string& key, const Json& value, const Json& fallback) {
  if (value != fallback) return train.set(key, value);
  if (train.root().value(key, fallback) != fallback) train.erase(key);
}

Count replicas_of(const Sources& sources) {
  return std::max<Count>(sources.hardware.ranks / ranks_per_model(Fields(sources.train)), 1);
}

void turn_on(Sources& sources, const std::vector<Setting>& switches) {
  const Defaults defaults(sources.stack);
  Document& train = sources.train;
  for (const Setting setting : switches) {
    const std::string key = sources.trainer->key_of(setting);
    if (setting == Setting::optimizer_offload) {
      train.set(key, true);
      train.set("use_precision_aware_optimizer", true);  // or the master weights would stay on the device
      set_key(train, "optimizer_offload_fraction", 1, 1);
    } else if (setting != Setting::expert_dispatcher) {
      set_key(train, key, true, setting != Setting::grouped_experts || defaults.groups_experts());
    }
    if (setting == Setting::fused_activation) set_key(train, "no_bias_swiglu_fusion", false, false);
  }
}

void set_layout(Sources& sources, const ParallelLayout& layout) {
  Document& train = sources.train;
  for (const auto& [name, value, is_flag] : keys_of_layout(layout)) {
    // Without tensor parallelism, this one does nothing.
    if (layout.tensor == 1 && std::string_view(name) == "sequence_parallel") continue;
    set_key(train, name, is_flag ? Json(value == 1) : Json(value), is_flag ? Json(false) : Json(1));
  }
  const bool is_cut = sources.model->experts() != nullptr && Defaults(sources.stack).cuts_experts();
  set_key(train, "expert_tensor_parallel_size", 1, is_cut ? layout.tensor : 1);
  for (const char* key :
       {"decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "pipeline_model_parallel_layout",
        "num_layers_per_virtual_pipeline_stage", "microbatch_group_size_per_vp_stage"}) {
    train.erase(key);
  }
}

}  // namespace

void set_parallelism(Sources& sources, const Settings& settings) {
  if (settings.megatron_switches) turn_on(sources, *settings.megatron_switches);
  if (settings.layout) set_layout(sources, *settings.layout);
  if (settings.batch || (!settings.layout && !settings.devices)) return;
  const Fields train(sources.train);
  const Count samples = ceil_div(train.count("global_batch_size", kDefaultGlobalBatch), replicas_of(sources));
  const Count batch = std::gcd(samples, train.count("micro_batch_size", 1));
  set_batches(sources, {batch, samples / batch});
}

// Without it, the job keeps any selective recomputation that it has.
void set_recomputation(Sources& sources, bool recomputes) {
  Document& train = sources.train;
  if (recomputes) {
    train.set("recompute_granularity", "full");
    train.set("recompute_method", "uniform");
    train.set("recompute_num_layers", 1);
    train.erase("moe_layer_recompute");
  } else if (Fields(train).text("recompute_granularity") == "full") {
    for (const char* key : {"recompute_granularity", "recompute_method", "recompute_num_layers"}) train.erase(key);
  }
}

void set_batches(Sources& sources, const Settings::Batch& batch) {
  set_key(sources.train, "micro_batch_size", batch.micro_batch, 1);
  set_key(sources.train, "global_batch_size", batch.micro_batch * batch.accumulation * replicas_of(sources),
          kDefaultGlobalBatch);
}

}  // namespace memplan::swift::megatron
