#include "trainers/common/back_end_hazards.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "model_specs/job/trainer.hpp"
#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/fsdp.hpp"
#include "trainers/common/start_hazards.hpp"

namespace memplan {
namespace {

constexpr const char* kSearch = "ddp_reentrant_checkpoints";
constexpr const char* kUnused = "ddp_unused_parameters";
constexpr const char* kUnits = "fsdp_layer_class";
constexpr const char* kScaler = "fsdp_fused_scaler";
constexpr const char* kViews = "fsdp_original_parameters";
constexpr const char* kTower = "fsdp_flattened_tower";
constexpr const char* kReentry = "fsdp_reentrant_checkpoints";
constexpr const char* kPrefetch = "fsdp_prefetched_adapters";
constexpr const char* kTwice = "fsdp_checkpoints_twice";
constexpr const char* kUnitsKey = "transformer_layer_cls_to_wrap";

bool names_units(const Sources& sources) {
  return (sources.fsdp_config && Fields(*sources.fsdp_config).has(kUnitsKey)) ||
         (sources.accelerate &&
          Fields(*sources.accelerate).section("fsdp_config").has(std::string("fsdp_") + kUnitsKey));
}

// The Trainer's own keys win over the launcher's.
bool is_set_by_trainer(const Sources& sources) { return Fields(sources.train).is_active("fsdp"); }

void set_fsdp_key(const std::string& key, const Json& value, Sources& sources) {
  if (!is_set_by_trainer(sources)) return sources.accelerate.value().merge("fsdp_config.fsdp_" + key, value);
  Document config = sources.fsdp_config.value_or(Document());
  config.set(key, value);
  sources.train.set("fsdp_config", config.root());
  sources.fsdp_config = config;
}

void add_fsdp_hazards(const Sources& sources, const Fsdp& fsdp, Scenario& scenario) {
  const Job& job = scenario.job;
  const Stack& stack = scenario.stack;
  // accelerate's utils/dataclasses.py, FullyShardedDataParallelPlugin.set_auto_wrap_policy, looks for each class of
  // `_no_split_modules`. From 1.16 on it passes over those that it does not find.
  const Ecosystem& family = scenario.model.family->ecosystem;
  if (fsdp.wrapping == Fsdp::Wrapping::by_layer && !stack.is_at_least("transformers", family.names_its_units_since) &&
      !stack.is_at_least("accelerate", {1, 16}) && !names_units(sources)) {
    scenario.hazards.push_back(
        {kUnits, fmt::format("this model names a class of layer that it does not have, so accelerate stops; set "
                             "fsdp_{}: {}",
                             kUnitsKey, family.fsdp_units)});
  }
  // transformers' trainer.py, Trainer.create_accelerator_and_postprocess.
  if (job.checkpoints && fsdp.checkpoints != Fsdp::Checkpoints::none) {
    scenario.hazards.push_back(
        {kTwice, fmt::format("the Trainer refuses {} together with FSDP's own activation_checkpointing; turn one off",
                             scenario.key_of(Setting::checkpointing))});
  }
  // torch/optim/adam.py, _fused_adam, does not take the shape of ShardedGradScaler's `found_inf`.
  if (fsdp.version == 1 && job.half_precision == DType::fp16 && job.optimizer == OptimizerKind::fused_adamw) {
    scenario.hazards.push_back(
        {kScaler, "under FSDP 1 and fp16, the fused AdamW fails at its first step; set optim: adamw_torch"});
  }
  // torch/distributed/fsdp/_flat_param.py, FlatParamHandle._writeback_orig_params, takes a 4-bit weight for a changed
  // one.
  if (fsdp.version == 1 && fsdp.keeps_original_parameters && !fsdp.reshards_after_forward && fsdp.group > 1 &&
      scenario.model.quantization.packs()) {
    scenario.hazards.push_back({kViews,
                                "FSDP 1 fails in the first backward pass if 4-bit weights stay gathered after the "
                                "forward pass; set use_orig_params: false in its config"});
  }
  // The same file's FlatParamHandle._use_unsharded_views finds a plain tensor for a frozen weight that is tied.
  if (fsdp.version == 1 && fsdp.keeps_original_parameters && fsdp.group == 1 && job.tuning == Tuning::lora &&
      scenario.model.head.ties_embeddings) {
    scenario.hazards.push_back({kViews,
                                "without sharding, FSDP 1 fails on frozen embeddings that are tied; set "
                                "use_orig_params: false in its config"});
  }
  // After a pass with gradients the adapters stay views (FlatParamHandle._use_sharded_flat_param), which PEFT cannot
  // freeze for the reference. A reentrant checkpoint's first pass has no gradients, and neither has KTO's last.
  const bool reenters_all = job.checkpoints && job.checkpointing != Checkpointing::non_reentrant &&
                            std::ranges::count(job.lora.targets, scenario.model.names.head) == 0;
  if (fsdp.version == 1 && fsdp.keeps_original_parameters && !fsdp.reshards_after_forward && fsdp.group > 1 &&
      job.is<Dpo>() && job.reference == Reference::adapters_off && !reenters_all) {
    scenario.hazards.push_back({kViews,
                                "adapters that stay gathered after the forward pass cannot be turned off for the "
                                "reference; set use_orig_params: false in FSDP's config"});
  }
  // The reference's pass prefetches adapters that it then skips. Their modules are left with views, so PEFT's
  // `enable_adapters` misses the parameters, which stay frozen (_runtime_utils.py, _finalize_params).
  if (fsdp.version == 1 && fsdp.keeps_original_parameters && fsdp.prefetches_forward &&
      job.reference == Reference::adapters_off) {
    scenario.hazards.push_back(
        {kPrefetch,
         "FSDP 1 prefetches adapters while they are turned off for the reference, and then fails "
         "or skips their updates; set forward_prefetch: false in its config"});
  }
  // transformers' modeling_utils.py, ModuleUtilsMixin.dtype, needs a parameter, and FSDP has moved them all to the
  // root.
  if (fsdp.version == 1 && !fsdp.keeps_original_parameters && fsdp.wrapping == Fsdp::Wrapping::none &&
      job.tuning != Tuning::lora && scenario.model.vision) {
    scenario.hazards.push_back({kTower,
                                "without wrapping, FSDP 1 leaves the vision tower no parameter to read its dtype from; "
                                "set use_orig_params: true in its config"});
  }
  if (reenters_outer_unit(job) && fsdp.wrapping == Fsdp::Wrapping::none) {
    scenario.hazards.push_back({kReentry,
                                "FSDP 1 shards the model again after the first reentrant checkpoint's backward pass, "
                                "so the next one fails; wrap the layers"});
  }
  const auto stop = [&](const char* message) { scenario.hazards.push_back({"fsdp_setup_fails", message}); };
  // torch/distributed/fsdp/_init_utils.py, _init_process_group_state.
  if (fsdp.is_hybrid && fsdp.wrapping == Fsdp::Wrapping::none) {
    stop("hybrid sharding needs a wrapping policy; wrap the layers");
  }
  if (fsdp.version == 1 || !fsdp.fills_from_rank0) return;
  // accelerate's utils/fsdp_utils.py, fsdp2_prepare_model and fsdp2_load_full_state_dict.
  if (fsdp.offloads && !stack.is_at_least("accelerate", {1, 13})) {
    stop("FSDP 2 cannot offload together with cpu_ram_efficient_loading before accelerate 1.13; use FSDP 1");
  }
  // It ties the weights again, and PEFT's layer has no weight to set.
  if (job.tuning == Tuning::lora && scenario.model.head.ties_embeddings &&
      std::ranges::count(job.lora.targets, scenario.model.names.head) > 0) {
    stop("under FSDP 2, cpu_ram_efficient_loading fails on a tied head that has an adapter; use FSDP 1");
  }
  if (const ExpertsSpec* experts = scenario.model.experts();
      experts && experts->router == ExpertsSpec::Router::fp32_sigmoid) {
    stop("under FSDP 2, cpu_ram_efficient_loading fails on the buffer of this model's routers; use FSDP 1");
  }
}

// A reward model's loss does not come from the head, and Liger's fused loss reads the head's weight past its adapter.
bool trains_unused_head(const Scenario& scenario) {
  const Job& job = scenario.job;
  if (scenario.model.head.labels > 0) return false;
  const auto names_head = [&](const std::vector<std::string>& names) {
    return std::ranges::count(names, scenario.model.names.head) > 0;
  };
  if (job.tuning == Tuning::lora && names_head(job.lora.targets)) {
    return job.is<RewardModelling>() || scenario.model.liger.loss;
  }
  if (!job.is<RewardModelling>()) return false;
  if (job.tuning == Tuning::lora) return names_head(job.lora.whole_modules);
  return !scenario.model.head.ties_embeddings &&
         (job.tuning == Tuning::full ? !job.frozen.language_model : names_head(job.freeze.extra_modules));
}

bool adapts_unused_router(const Scenario& scenario) {
  const std::vector<std::string>& targets = scenario.job.lora.targets;
  return reads_router_weight_directly(scenario) && scenario.job.tuning == Tuning::lora &&
         (targets.empty() || std::ranges::count(targets, "gate") > 0);
}

bool trains_idle_tower(const Scenario& scenario) {
  const Job& job = scenario.job;
  const Media& media = scenario.media;
  if (!scenario.model.vision || media.images.count + media.frames.count + media.dummy.count > 0) return false;
  const auto names_tower = [](const std::string& pattern) { return pattern.find("vis") != std::string::npos; };
  if (job.tuning == Tuning::lora) {
    return !job.frozen.tower && job.lora.targets.empty() && (job.lora.pattern.empty() || names_tower(job.lora.pattern));
  }
  if (!job.choices.empty() && std::ranges::none_of(job.choices, names_tower, &NamedChoice::pattern)) return false;
  // Freezing by the names of Qwen's modules misses the norms and the convolution around GLM's blocks.
  const bool misses_some = scenario.model.vision->kind == VisionSpec::Kind::glm && !job.frozen.projector_has_deepstack;
  return job.tuning == Tuning::full && (misses_some || !(job.frozen.tower && job.frozen.projector));
}

// The indexer of sparse attention only chooses keys, so no gradient reaches it.
bool trains_indexer(const Scenario& scenario) {
  const Job& job = scenario.job;
  if (!scenario.model.has_sparse_attention()) return false;
  if (job.tuning == Tuning::lora) return job.lora.targets.empty() && job.lora.pattern.empty();
  return job.tuning == Tuning::full || std::ranges::any_of(job.freeze.modules, [](const std::string& name) {
           return name == "all" || name == "self_attn";
         });
}

// What trains and gets no gradient; null if nothing does.
const char* unused_part(const Scenario& scenario) {
  if (trains_unused_head(scenario)) return "lm_head";
  if (adapts_unused_router(scenario)) return "the router's adapter";
  if (trains_indexer(scenario)) return "the attention's indexer";
  return trains_idle_tower(scenario) ? "the vision part, which sees no picture," : nullptr;
}

bool needs_search(const Scenario& scenario) {
  return std::holds_alternative<SequenceValues>(scenario.job.recipe.loss) || unused_part(scenario) != nullptr;
}

// torch/csrc/distributed/c10d/reducer.cpp, ensure_prior_reduction_finished and checkAndRaiseMarkedTwiceError.
void add_ddp_hazards(const DataParallel& ddp, Scenario& scenario) {
  const Job& job = scenario.job;
  if (const char* part = unused_part(scenario); part != nullptr && !ddp.finds_unused) {
    scenario.hazards.push_back(
        {kUnused,
         fmt::format(
             "{} trains but gets no gradient, so DDP stops at the second step; set ddp_find_unused_parameters: true",
             part)});
  }
  if (ddp.finds_unused && job.checkpoints && job.checkpointing != Checkpointing::non_reentrant) {
    scenario.hazards.push_back(
        {kSearch, "DDP searches for unused parameters, which fails under reentrant checkpointing; " +
                      (needs_search(scenario)
                           ? "use DeepSpeed, or turn " + scenario.key_of(Setting::reentrant_checkpoints) + " off"
                           : "set ddp_find_unused_parameters: false")});
  }
}

void add_zero3_hazards(Scenario& scenario) {
  const Job& job = scenario.job;
  const Stack& stack = scenario.stack;
  const auto is_embedding = [&](const std::string& name) { return name.ends_with(scenario.model.names.embedding); };
  // deepspeed/runtime/zero/parameter_offload.py, _register_deepspeed_module.
  if (stack.is_at_least("deepspeed", {0, 18, 4}) && stack.behaviour.peft_shares_backward_hooks &&
      !std::ranges::all_of(job.lora.whole_modules, is_embedding)) {
    scenario.hazards.push_back(
        {"zero3_copied_modules", fmt::format("with {}, this ZeRO-3 takes a copy's backward hooks for its wrapper's; "
                                             "use DeepSpeed 0.19.3 or later, or ZeRO-2",
                                             scenario.key_of(Setting::whole_modules))});
  }
  // modeling_qwen2_5_omni.py, kaiser_sinc_filter1d, mixes tensors that `zero.Init` moves with one that it does not.
  if (!scenario.model.idle_weights.empty() && !scenario.model.quantization.packs()) {
    scenario.hazards.push_back({"model_cannot_load",
                                "this model's speech decoder cannot be built under ZeRO-3; use ZeRO-2, or set "
                                "enable_audio_output to false in its config.json"});
  }
  // deepspeed/runtime/zero/stage3.py, _create_fp16_partitions_with_defragmentation. Adapters and value heads are fp32.
  const bool has_two_dtypes = job.tuning == Tuning::lora ? !job.lora.whole_modules.empty() : job.is<RewardModelling>();
  if (stack.is_at_least("deepspeed", {0, 20}) && job.deepspeed()->parameter_offload && job.half_precision &&
      has_two_dtypes) {
    scenario.hazards.push_back({"zero3_offload_dtypes",
                                "what trains is in two dtypes, which DeepSpeed 0.20 refuses under offload_param; use "
                                "an earlier DeepSpeed, or keep the parameters on the device"});
  }
}

}  // namespace

void add_back_end_hazards(const Sources& sources, bool layers_have_frozen_weights, Scenario& scenario) {
  const Job& job = scenario.job;
  const bool reenters = job.checkpointing != Checkpointing::non_reentrant;
  const std::string reentry_key = scenario.key_of(Setting::reentrant_checkpoints);
  if (job.zero_stage() == 3 && job.checkpoints && !reenters && layers_have_frozen_weights &&
      !scenario.stack.behaviour.holds_recomputed_frozen_weights) {
    scenario.hazards.push_back(
        {"zero3_checkpoint_error",
         "before DeepSpeed 0.19.3, ZeRO-3 releases frozen weights before PyTorch has checked them, which "
         "raises CheckpointError; make the checkpoints reentrant with " +
             reentry_key});
  }
  // TRL's models/activation_offloading.py spares whatever lies where a weight lay before the engine moved it. A
  // checkpoint whose input is spared frees nothing, so the tensors of one more layer pile up.
  if (job.activation_offload && job.activation_offload->spares_weights && job.checkpoints && reenters &&
      !job.data_parallel()) {
    scenario.hazards.push_back({"offloaded_layers_pile_up",
                                "with reentrant checkpoints under DeepSpeed or FSDP, activation_offloading can by "
                                "chance leave more layers' tensors on the device than is simulated; turn it off",
                                Severity::tight});
  }
  if (job.data_parallel() && scenario.cluster.ranks > 1) add_ddp_hazards(*job.data_parallel(), scenario);
  if (job.fsdp()) add_fsdp_hazards(sources, *job.fsdp(), scenario);
  if (job.zero_stage() == 3) add_zero3_hazards(scenario);
}

void mend_back_end_hazard(const std::string& id, Sources& sources) {
  if (id == kSearch && !needs_search(resolve(sources))) sources.train.set("ddp_find_unused_parameters", false);
  if (id == kUnused) sources.train.set("ddp_find_unused_parameters", true);
  if (id == kScaler) sources.train.set("optim", "adamw_torch");
  if (id == kTwice) set_fsdp_key("activation_checkpointing", false, sources);
  if (id == kPrefetch) set_fsdp_key("forward_prefetch", false, sources);
  if (id == kViews || id == kTower) set_fsdp_key("use_orig_params", id == kTower, sources);
  if (id == kReentry && is_set_by_trainer(sources)) {
    sources.train.set("fsdp", fmt::format("{} auto_wrap", fmt::join(Fields(sources.train).list("fsdp"), " ")));
  } else if (id == kReentry) {
    set_fsdp_key("auto_wrap_policy", "TRANSFORMER_BASED_WRAP", sources);
  }
  if (id != kUnits) return;
  const std::string units(sources.model->family->ecosystem.fsdp_units);
  set_fsdp_key(kUnitsKey, is_set_by_trainer(sources) ? Json(split(units, ',')) : Json(units), sources);
}

}  // namespace memplan
