#include "trainers/llamafactory/megatron.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "model_specs/hardware/overheads.hpp"
#include "model_specs/job/trainer.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/llamafactory/keys.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

constexpr Range kGroup{1, 1 << 14};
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

// A key of the model's config may stand in `additional_configs`, or beside the others.
class Keys {
 public:
  Keys(const Fields& train, const Fields& additional) : train_(train), additional_(additional) {}

  const Fields& of(const char* key) const { return additional_.has(key) && !is_trainers(key) ? additional_ : train_; }
  bool flag(const char* key) const { return of(key).flag(key); }
  Count size(const char* key, Count fallback = 1) const { return of(key).count(key, fallback, kGroup); }
  std::optional<Count> layers(const char* key) const {
    return of(key).has(key) ? std::optional(of(key).count(key, 0, {0, kGroup.most})) : std::nullopt;
  }
  std::string choice(const char* key, const std::vector<std::string>& options) const {
    return of(key).choice(key, options);
  }

 private:
  const Fields& train_;
  const Fields& additional_;
};

ParallelLayout read_layout(const Keys& keys) {
  ParallelLayout layout{keys.size(kSizes[0]), keys.size(kSizes[1]), keys.size(kSizes[2]), keys.size(kSizes[3]),
                        keys.size(kSizes[4])};
  layout.expert_tensor = keys.size("expert_tensor_parallel_size", layout.tensor);
  layout.splits_sequence = layout.tensor > 1 && (keys.flag("sequence_parallel") || layout.experts > 1);
  layout.embedding_counts_as_layer = keys.flag("account_for_embedding_in_pipeline_split");
  layout.loss_counts_as_layer = keys.flag("account_for_loss_in_pipeline_split");
  layout.first_stage_layers = keys.layers("num_layers_in_first_pipeline_stage");
  layout.last_stage_layers = keys.layers("num_layers_in_last_pipeline_stage");
  return layout;
}

std::string some_that_divide(const ModelSpec& model, Count ranks) {
  std::set<Count> tensor;
  std::set<Count> experts;
  std::map<Count, std::string> pipeline;
  for (const ParallelLayout& layout : dividing_layouts(model, ranks, ranks)) {
    tensor.insert(layout.tensor);
    experts.insert(layout.experts);
    pipeline[layout.pipeline] = fmt::format(
        "{}{}", layout.pipeline,
        layout.embedding_counts_as_layer ? " (with account_for_embedding_ and account_for_loss_in_pipeline_split)"
        : layout.loss_counts_as_layer    ? " (with account_for_loss_in_pipeline_split)"
                                         : "");
  }
  std::vector<std::string> stages;
  stages.reserve(pipeline.size());
  for (const auto& [size, text] : pipeline) stages.push_back(text);
  return fmt::format("on {} devices, these divide, as long as their product does too: tensor {}; pipeline {}{}", ranks,
                     fmt::join(tensor, ", "), fmt::join(stages, ", "),
                     model.experts() ? fmt::format("; expert {}", fmt::join(experts, ", ")) : "");
}

FusedKernels read_kernels(const Keys& keys, const ParallelLayout& layout, const ModelSpec& model) {
  using Loss = FusedKernels::Loss;
  keys.choice("transformer_impl", {"transformer_engine"});
  const bool is_engines = keys.choice("cross_entropy_fusion_impl", {"native", "te"}) == "te";
  const bool fuses_loss = keys.flag("cross_entropy_loss_fusion");
  return {.norms = true,
          .rotary = keys.flag("apply_rope_fusion") && model.rotary.axes == 1 && !model.has_latent_attention(),
          .swiglu = keys.flag("bias_activation_fusion"),
          .experts = true,
          .is_megatrons = true,
          .recomputes_attention = keys.of("recompute_granularity").text("recompute_granularity") == "selective",
          .context_swaps_heads = keys.choice("cp_comm_type", {"p2p", "a2a"}) == "a2a",
          .runs_experts_in_turn = !keys.flag("moe_grouped_gemm"),
          .gathers_all_tokens = keys.choice("moe_token_dispatcher_type", {"allgather", "alltoall"}) == "allgather" &&
                                !keys.flag("variable_seq_lengths"),
          .loss = !fuses_loss          ? Loss::widened
                  : is_engines         ? Loss::in_place
                  : layout.tensor == 1 ? Loss::one_copy
                                       : Loss::widened};
}

void read_recomputation(const Keys& keys, Megatron& megatron, Job& job) {
  job.checkpoints = keys.choice("recompute_granularity", {"none", "full", "selective"}) == "full";
  job.checkpointing = Checkpointing::reentrant;
  keys.choice("recompute_modules", {"core_attn"});
  if (!job.checkpoints) return;
  const Count layers = keys.layers("recompute_num_layers").value_or(1);
  if (keys.choice("recompute_method", {"uniform", "block"}) == "block") {
    megatron.recomputed_layers = layers;
  } else if (layers != 1) {
    keys.of("recompute_num_layers").fail("recompute_num_layers", "several layers in one checkpoint are not modelled");
  }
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
  const Count ranks = sources.hardware.ranks;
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
  const Keys keys(train, additional);
  Megatron megatron{.layout = read_layout(keys)};
  const ParallelLayout& layout = megatron.layout;
  if (const std::optional<Misfit> misfit = misfit_of(layout, model, ranks, job.accumulation)) {
    const std::string where = misfit->setting ? sources.trainer->key_of(*misfit->setting) + ':' : "--devices";
    throw InputError(fmt::format("{} {}: {}; {}", where, misfit->value, misfit->cause, some_that_divide(model, ranks)));
  }
  megatron.kernels = read_kernels(keys, layout, model);
  if (layout.context > 1 &&
      (model.delta_rule() || model.vision ||
       (megatron.kernels.context_swaps_heads && model.attention()->kv_heads % (layout.tensor * layout.context) != 0))) {
    keys.of(kSizes[3]).fail(
        kSizes[3], model.delta_rule() || model.vision
                       ? "not modelled with linear attention or a vision tower"
                       : fmt::format("with a2a, tensor × context parallelism must divide the {} key-value heads",
                                     model.attention()->kv_heads));
  }
  if (model.experts() && layout.tensor > 1 && !layout.splits_sequence) {
    train.fail("sequence_parallel", "Megatron needs it for experts under tensor parallelism; set it to true");
  }
  read_recomputation(keys, megatron, job);
  keys.choice("optimizer", {"adam"});
  megatron.shards_optimizer = keys.flag("use_distributed_optimizer");
  megatron.overlaps_gradients = keys.flag("overlap_grad_reduce");
  megatron.overlaps_weights = keys.flag("overlap_param_gather");
  megatron.fuses_accumulation = keys.flag("gradient_accumulation_fusion");
  megatron.has_fp32_gradients = job.half_precision == DType::bf16 || keys.flag("accumulate_allreduce_grads_in_fp32");
  const double capacity = keys.of("moe_expert_capacity_factor").number("moe_expert_capacity_factor", 0, 0, 1024);
  if (const ExpertsSpec* experts = model.experts()) {
    // A token goes to each expert at most once.
    const double most = static_cast<double>(std::min(layout.experts, experts->count / experts->per_token));
    megatron.experts_load =
        std::clamp(capacity > 0 ? capacity : assumed("busiest_experts_load"), 1.0, std::max(most, 1.0));
  }
  job.attention = Attention::flash;
  job.uses_linear_attention_kernels = model.delta_rule() != nullptr;
  job.packs |= keys.flag("sequence_packing");
  job.separates_packed = job.upcasts_logits = job.upcasts_norms = false;
  if (layout.experts > 1 && capacity == 0) {
    warnings.push_back({"experts_assumed_balanced",
                        sources.tokens ? "for samples of a given length, each rank's experts are taken to get an equal "
                                         "share of the tokens; moe_expert_capacity_factor: 1 makes sure of that"
                                       : fmt::format("the busiest rank's experts are taken to get {:g} times an equal "
                                                     "share of the tokens, and can get more; "
                                                     "moe_expert_capacity_factor: 1 bounds that",
                                                     megatron.experts_load)});
  }
  return megatron;
}

}  // namespace memplan::llamafactory
