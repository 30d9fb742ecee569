#include "simulator/analysis/known_failures.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model_specs/job/trainer.hpp"
#include "simulator/models/sharing_attention.hpp"
#include "simulator/strategies/tuned_model.hpp"

namespace memplan {
namespace {

// transformers' integrations/flash_attention.py, flash_attention_forward, casts the sinks even where there are none.
bool calls_broken_flash_attention(const Scenario& scenario) {
  const AttentionSpec* attention = scenario.model.attention();
  return scenario.stack.behaviour.flash_attention_crashes && scenario.job.attention == Attention::flash &&
         !scenario.job.megatron() && !scenario.model.uses_remote_code && attention != nullptr && !attention->has_sinks;
}

bool has_loose_experts(const Scenario& scenario) {
  if (!scenario.model.experts() || scenario.job.zero_stage() < 3) return false;
  const Behaviour& behaviour = scenario.stack.behaviour;
  const bool is_unlisted = std::ranges::count(scenario.warnings, "family_assumed", &Warning::id) > 0;
  return is_unlisted || (!scenario.job.recipe.marks_experts_as_leaves && !behaviour.lists_experts_as_leaves &&
                         behaviour.experts == ExpertsAre::looped_over_modules);
}

// How far the loader gets ahead depends on the disk. At worst all of the 16-bit weights arrive first.
bool may_fill_device_as_it_loads(const Scenario& scenario) {
  if (!scenario.stack.behaviour.loads_ahead_of_quantizing || !scenario.model.quantization.is_bitsandbytes()) {
    return false;
  }
  Recording unused;
  const Runtime state(unused, scenario.cluster.device, scenario.stack.behaviour);
  const Bytes whole = TunedModel(scenario).counts().total * size_of(scenario.model.dtype);
  return whole > scenario.cluster.capacity() - scenario.cluster.margin;
}

// modeling_gemma4.py, Gemma4TextModel.forward, hands one dict to all layers. A lender outside a checkpoint puts keys
// there whose graph leads back to an earlier checkpoint, which holds the dict. Python cannot collect such a cycle.
bool leaks_lent_keys(const Scenario& scenario) {
  const Job& job = scenario.job;
  const AttentionSpec* attention = scenario.model.attention();
  const bool may_pass_over_layers = job.freeze.layers < 0 || !job.lora.targets.empty() || !job.lora.pattern.empty();
  if (attention == nullptr || !attention->sharing || !job.checkpoints || job.recipe.checkpoints_frozen_layers ||
      job.checkpointing == Checkpointing::non_reentrant || !may_pass_over_layers) {
    return false;
  }
  Recording unused;
  const Runtime state(unused, scenario.cluster.device, scenario.stack.behaviour);
  const TunedModel model(scenario);
  const std::vector<DecoderLayer*> layers = model.module().all<DecoderLayer>();
  const auto is_checkpointed = [](const DecoderLayer* layer) { return layer->wrapper != nullptr; };
  return std::any_of(std::ranges::find_if(layers, is_checkpointed), layers.end(), [&](const DecoderLayer* layer) {
    return !is_checkpointed(layer) && dynamic_cast<const SharingAttention&>(layer->mixer()).lends();
  });
}

}  // namespace

Count largest_partition(const Scenario& scenario) {
  const DeepSpeed* config = scenario.job.deepspeed();
  if (!config || config->stage == 0 || config->optimizer_offload) return 0;
  Recording unused;
  const Runtime state(unused, scenario.cluster.device, scenario.stack.behaviour);
  const TunedModel model(scenario);
  Count largest = 0;
  for (const Parameters& group : model.optimizer_groups()) {
    largest = std::max(largest, ceil_div(numel_of(group), scenario.replicas()));
  }
  return config->stage == 3 && config->sub_group > 0 ? std::min(largest, config->sub_group) : largest;
}

bool overflows_partition(const Scenario& scenario) {
  const Job& job = scenario.job;
  const Behaviour& behaviour = scenario.stack.behaviour;
  if (!job.deepspeed() || scenario.cluster.device.platform != Platform::cuda) return false;

  const bool counts_in_32_bits = job.deepspeed()->names_optimizer
                                     ? behaviour.fused_adam_indexes_in_32_bits
                                     : is_bitsandbytes(job.optimizer) || behaviour.adamw_indexes_in_32_bits;
  return counts_in_32_bits && largest_partition(scenario) > kMost32BitElements;
}

bool misreads_position_ids(const Scenario& scenario) {
  const Job& job = scenario.job;
  return scenario.stack.behaviour.flash_misreads_3d_positions && scenario.model.family->passes_3d_positions &&
         !job.recipe.flattens_3d_positions && job.attention == Attention::flash && !job.is<Chat>() && !job.megatron() &&
         std::min(job.batch, job.eval_batch.value_or(job.batch)) == 1;
}

std::vector<Hazard> hazards_of(const Scenario& scenario) {
  std::vector<Hazard> hazards = scenario.hazards;
  const Job& job = scenario.job;
  const Stack& stack = scenario.stack;
  if (overflows_partition(scenario)) {
    hazards.push_back(
        {"int32_overflow", fmt::format("a rank's flat partition has {} elements, and this optimizer's kernels count to "
                                       "2^31: expect an illegal memory "
                                       "access, NaN or skipped updates; use more ranks, or ZeRO-3 with {} 1e9",
                                       largest_partition(scenario), scenario.key_of(Setting::sub_group))});
  }
  if (misreads_position_ids(scenario)) {
    hazards.push_back(
        {"qwen3_5_fa2_position_ids",
         "with these versions, fa2 reads past the end of a Qwen3.5 batch of one unpadded sample, which is an illegal "
         "memory access; " +
             scenario.trainer->advice(Advice::on_misread_positions)});
  }
  if (calls_broken_flash_attention(scenario)) {
    hazards.push_back(
        {"flash_attention_crashes",
         "FlashAttention-2 stops with an AttributeError on transformers 5.6.0; use an earlier release, or SDPA"});
  }
  if (may_fill_device_as_it_loads(scenario)) {
    hazards.push_back({kLoadsAhead,
                       fmt::format("transformers 5.0 to 5.3 may put the weights on the device faster than it quantizes "
                                   "them, and they do not fit unquantized; set {}=1, or use 5.4 or later",
                                   kSerialLoading),
                       Severity::tight});
  }
  if (leaks_lent_keys(scenario)) {
    hazards.push_back(
        {kLentKeysLeak, fmt::format("this model's frozen later layers keep tensors of every batch for good, so memory "
                                    "grows until the device is full; turn {} and {} off",
                                    scenario.key_of(Setting::reentrant_checkpoints),
                                    scenario.key_of(Setting::offloaded_checkpoints))});
  }
  if (has_loose_experts(scenario)) {
    hazards.push_back(
        {"zero3_experts_not_leaf",
         "ZeRO-3 may not know this model's expert blocks as leaf modules, and then hangs once ranks route differently; "
         "upgrade " +
             scenario.trainer->name() + ", or use ZeRO-2",
         stack.is_guessed(scenario.trainer->id()) ? Severity::doubt : Severity::tight});
  }
  if (job.zero_stage() == 3 && job.checkpoints && stack.behaviour.stage3_miscounts_gradients) {
    hazards.push_back(
        {"zero3_pending_gradients",
         "DeepSpeed 0.16.0 to 0.16.7 miscount pending gradients under checkpointing, and can need more than is shown "
         "here; use 0.16.8 or later",
         stack.known.contains("deepspeed") ? Severity::tight : Severity::doubt});
  }
  return hazards;
}

}  // namespace memplan
