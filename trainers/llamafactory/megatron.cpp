#include "trainers/llamafactory/megatron.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "trainers/common/environment.hpp"
#include "trainers/common/megatron.hpp"
#include "trainers/llamafactory/keys.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

constexpr std::array kSizes = {"tensor_model_parallel_size", "pipeline_model_parallel_size",
                               "virtual_pipeline_model_parallel_size", "context_parallel_size",
                               "expert_model_parallel_size"};
// mcore_adapter's training_args.py, MegatronArguments. Its trainer takes these from its arguments alone, and
// `additional_configs` reaches only the model's config.
bool is_trainers(std::string_view key) {
  constexpr std::array<std::string_view, 6> kKeys = {
      "use_distributed_optimizer",          "overlap_grad_reduce", "overlap_param_gather",
      "accumulate_allreduce_grads_in_fp32", "optimizer",           "sequence_packing"};
  return std::ranges::count(kKeys, key) > 0;
}

ParallelLayout read_layout(const MegatronKeys& keys) {
  ParallelLayout layout = read_megatron_layout(keys, true);
  layout.splits_sequence |= layout.tensor > 1 && layout.experts > 1;
  layout.first_stage_layers = keys.layers("num_layers_in_first_pipeline_stage");
  layout.last_stage_layers = keys.layers("num_layers_in_last_pipeline_stage");
  return layout;
}

FusedKernels read_kernels(const MegatronKeys& keys, const ModelSpec& model) {
  keys.choice("transformer_impl", {"transformer_engine"});
  const bool is_engines = keys.choice("cross_entropy_fusion_impl", {"native", "te"}) == "te";
  return {.norms = true,
          .rotary = keys.flag("apply_rope_fusion") && model.rotary.axes == 1 && !model.has_latent_attention(),
          .swiglu = keys.flag("bias_activation_fusion"),
          .experts = true,
          .is_megatrons = true,
          .context_swaps_heads = keys.choice("cp_comm_type", {"p2p", "a2a"}) == "a2a",
          .runs_experts_in_turn = !keys.flag("moe_grouped_gemm"),
          .gathers_all_tokens = keys.choice("moe_token_dispatcher_type", {"allgather", "alltoall"}) == "allgather" &&
                                !keys.flag("variable_seq_lengths"),
          .loss = megatron_loss_kind(keys.flag("cross_entropy_loss_fusion"), is_engines)};
}

void refuse_what_it_lacks(const Fields& train, const ModelSpec& model, const Job& job) {
  if (!model.family->ecosystem.has_megatron_model) {
    train.fail(
        "model_name_or_path",
        fmt::format("LLaMA-Factory does not run {} models on Megatron; use DeepSpeed or FSDP", model.family->type));
  }
  if (job.tuning != Tuning::full) train.fail("finetuning_type", "under Megatron, only full is modelled");
  if (!is_language_modelling(job.objective)) train.fail("stage", "under Megatron, only sft and pt are modelled");
  if (!job.half_precision) train.fail("bf16", "Megatron in float32 is not modelled");
  for (const char* key : {"deepspeed", "fsdp", "quantization_bit", "enable_liger_kernel", "use_liger_kernel",
                          "use_v1_kernels", "neftune_noise_alpha"}) {
    if (train.is_active(key)) {
      train.fail(key, "this does nothing under Megatron, so the job would not be what the config says");
    }
  }
}

}  // namespace

bool asks_for_megatron(const Sources& sources) {
  const Fields train(sources.train);
  const auto is_split = [&](const char* key) { return train.count(key, 1, {.least = -1}) > 1; };
  return is_enabled(sources.environment, "USE_MCA") || std::ranges::any_of(kSizes, is_split) ||
         train.flag("sequence_parallel") || train.flag("use_distributed_optimizer") ||
         train.is_active("recompute_granularity");
}

void warn_of_megatron_keys(const Fields& train, Warnings& warnings) {
  // hparams/parser.py, get_train_args, overwrites it.
  if (train.flag("use_mca")) {
    train.fail(
        "use_mca",
        "this does nothing, and only the variable USE_MCA chooses Megatron; add --env USE_MCA=1 if the job sets it");
  }
  for (const std::string& key : train.keys()) {
    if (!train_keys().treats_as(key, "megatron") || !train.is_active(key) ||
        std::find(kSizes.begin(), kSizes.end(), key) != kSizes.end()) {
      continue;
    }
    warnings.push_back(
        {"unknown_key",
         train.describe(key) + ": a key of Megatron alone, left out of the simulation; --env USE_MCA=1 turns that on"});
  }
}

Megatron read_megatron(const Sources& sources, Job& job, Warnings& warnings) {
  const Fields train(sources.train);
  const Document section =
      sources.others.contains(kAdditionalConfigs) ? sources.others.at(kAdditionalConfigs) : Document();
  const Fields additional(section);
  const ModelSpec& model = *sources.model;
  refuse_what_it_lacks(train, model, job);
  if (!Release(sources.stack).has_megatron()) throw InputError("--stack: LLaMA-Factory runs Megatron from 0.9.4 on");
  for (const std::string& key : additional.keys()) {
    if (!train_keys().treats_as(key, "megatron")) additional.fail(key, "this setting is not modelled");
    // The process groups are made from the arguments (initialize.py, initialize_megatron).
    if (std::ranges::count(kSizes, key) > 0 && additional.text(key) != train.text(key, "1")) {
      additional.fail(key, "the ranks are not grouped by this section; set the same size beside the other keys");
    }
    if (is_trainers(key)) {
      warnings.push_back({"megatron_key_inactive",
                          additional.describe(key) + " does nothing there; it counts only beside the other keys"});
    }
  }
  train_keys().check(additional, warnings);
  // A key of the model's config may stand in `additional_configs`, or beside the others.
  const MegatronKeys keys(
      [&](const char* key) -> const Fields& { return additional.has(key) && !is_trainers(key) ? additional : train; });
  Megatron megatron{.layout = read_layout(keys)};
  megatron.kernels = read_kernels(keys, model);
  refuse_megatron_layout(keys, sources, megatron, job.accumulation);
  read_megatron_recomputation(keys, "none", megatron, job);
  megatron.recomputation.of_tower = job.checkpoints;
  keys.choice("optimizer", {"adam"});
  megatron.shards_optimizer = keys.flag("use_distributed_optimizer");
  megatron.overlaps_gradients = keys.flag("overlap_grad_reduce");
  megatron.overlaps_weights = keys.flag("overlap_param_gather");
  megatron.fuses_accumulation = keys.flag("gradient_accumulation_fusion");
  megatron.has_fp32_gradients = job.half_precision == DType::bf16 || keys.flag("accumulate_allreduce_grads_in_fp32");
  read_experts_load(keys, sources, megatron, warnings);
  job.attention = Attention::flash;
  job.uses_linear_attention_kernels = model.delta_rule() != nullptr;
  job.packs |= keys.flag("sequence_packing");
  job.separates_packed = job.upcasts_logits = job.upcasts_norms = false;
  return megatron;
}

}  // namespace memplan::llamafactory
