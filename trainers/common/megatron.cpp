#include "trainers/common/megatron.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "model_specs/hardware/overheads.hpp"
#include "model_specs/job/trainer.hpp"

namespace memplan {
namespace {

constexpr Count kLargestGroup = 1 << 14;
constexpr const char* kContext = "context_parallel_size";

std::string some_that_divide(const ModelSpec& model, Count ranks, bool cuts_experts) {
  std::set<Count> tensor;
  std::set<Count> experts;
  std::map<Count, std::string> pipeline;
  for (const ParallelLayout& layout : dividing_layouts(model, ranks, ranks, cuts_experts)) {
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

void read_recomputed_modules(const Fields& fields, Megatron& megatron) {
  for (const std::string& name : fields.list("recompute_modules", "core_attn")) {
    bool* part = name == "core_attn" ? &megatron.kernels.recomputes_attention
                 : name == "mlp"     ? &megatron.recomputation.of_mlp
                 : name == "moe"     ? &megatron.recomputation.of_experts
                                     : nullptr;
    if (part == nullptr) fields.fail("recompute_modules", name + " is not modelled; core_attn, mlp and moe are");
    *part = true;
  }
}

}  // namespace

Count MegatronKeys::size(const char* key, Count fallback) const {
  return of(key).count(key, fallback, {1, kLargestGroup});
}

std::optional<Count> MegatronKeys::layers(const char* key) const {
  return of(key).has(key) ? std::optional(of(key).count(key, 0, {0, kLargestGroup})) : std::nullopt;
}

ParallelLayout read_megatron_layout(const MegatronKeys& keys, bool cuts_experts_by_default) {
  ParallelLayout layout{keys.size("tensor_model_parallel_size"), keys.size("pipeline_model_parallel_size"),
                        keys.size("virtual_pipeline_model_parallel_size"), keys.size(kContext),
                        keys.size("expert_model_parallel_size")};
  layout.expert_tensor = keys.size("expert_tensor_parallel_size", cuts_experts_by_default ? layout.tensor : 1);
  layout.splits_sequence = layout.tensor > 1 && keys.flag("sequence_parallel");
  layout.embedding_counts_as_layer = keys.flag("account_for_embedding_in_pipeline_split");
  layout.loss_counts_as_layer = keys.flag("account_for_loss_in_pipeline_split");
  return layout;
}

std::vector<LayoutKey> keys_of_layout(const ParallelLayout& layout) {
  return {{"tensor_model_parallel_size", layout.tensor, false},
          {"pipeline_model_parallel_size", layout.pipeline, false},
          {"virtual_pipeline_model_parallel_size", layout.chunks, false},
          {kContext, layout.context, false},
          {"expert_model_parallel_size", layout.experts, false},
          {"sequence_parallel", layout.splits_sequence ? 1 : 0, true},
          {"account_for_embedding_in_pipeline_split", layout.embedding_counts_as_layer ? 1 : 0, true},
          {"account_for_loss_in_pipeline_split", layout.loss_counts_as_layer ? 1 : 0, true}};
}

std::string megatron_key_of(Setting setting) {
  switch (setting) {
    case Setting::tensor_parallel: return "tensor_model_parallel_size";
    case Setting::pipeline_parallel: return "pipeline_model_parallel_size";
    case Setting::pipeline_chunks: return "virtual_pipeline_model_parallel_size";
    case Setting::expert_parallel: return "expert_model_parallel_size";
    case Setting::expert_tensor_parallel: return "expert_tensor_parallel_size";
    case Setting::distributed_optimizer: return "use_distributed_optimizer";
    case Setting::fused_activation: return "bias_activation_fusion";
    case Setting::grouped_experts: return "moe_grouped_gemm";
    case Setting::expert_dispatcher: return "moe_token_dispatcher_type";
    default: return "";
  }
}

void refuse_megatron_layout(const MegatronKeys& keys, const Sources& sources, const Megatron& megatron,
                            Count accumulation) {
  const ModelSpec& model = *sources.model;
  const ParallelLayout& layout = megatron.layout;
  const Count ranks = sources.hardware.ranks;
  if (const std::optional<Misfit> misfit = misfit_of(layout, model, ranks, accumulation)) {
    const std::string where = misfit->setting ? sources.trainer->key_of(*misfit->setting) + ':' : "--devices";
    throw InputError(fmt::format("{} {}: {}; {}", where, misfit->value, misfit->cause,
                                 some_that_divide(model, ranks, megatron.cuts_experts_by_default)));
  }
  if (layout.context > 1 && (model.delta_rule() || model.vision)) {
    keys.of(kContext).fail(kContext, "not modelled with linear attention or a vision tower");
  }
  if (layout.context > 1 && megatron.kernels.context_swaps_heads &&
      model.attention()->kv_heads % (layout.tensor * layout.context) != 0) {
    keys.of(kContext).fail(kContext,
                           fmt::format("with a2a, tensor × context parallelism must divide the {} key-value heads",
                                       model.attention()->kv_heads));
  }
  if (model.experts() && layout.tensor > 1 && !layout.splits_sequence) {
    keys.of("sequence_parallel")
        .fail("sequence_parallel", "Megatron needs it for experts under tensor parallelism; set it to true");
  }
}

FusedKernels::Loss megatron_loss_kind(bool is_fused, bool is_engines) {
  using Loss = FusedKernels::Loss;
  if (!is_fused) return Loss::widened;
  return is_engines ? Loss::in_place : Loss::compiled;
}

void read_megatron_recomputation(const MegatronKeys& keys, const std::string& granularity, Megatron& megatron,
                                 Job& job) {
  const std::string asked =
      keys.choice("recompute_granularity", {granularity, "full", granularity == "none" ? "selective" : "none"});
  job.checkpoints = asked == "full";
  job.checkpointing = Checkpointing::reentrant;
  if (asked == "selective") read_recomputed_modules(keys.of("recompute_modules"), megatron);
  if (!job.checkpoints) return;
  if (keys.choice("recompute_method", {"uniform", "block"}) == "block") {
    megatron.recomputation.layers = keys.layers("recompute_num_layers").value_or(1);
  } else {
    megatron.recomputation.layers_together = keys.size("recompute_num_layers");
  }
}

void read_experts_load(const MegatronKeys& keys, const Sources& sources, Megatron& megatron, Warnings& warnings) {
  const ParallelLayout& layout = megatron.layout;
  const double capacity = keys.of("moe_expert_capacity_factor").number("moe_expert_capacity_factor", 0, 0, 1024);
  if (const ExpertsSpec* experts = sources.model->experts()) {
    // A token goes to each expert at most once.
    const double most = static_cast<double>(std::min(layout.experts, experts->count / experts->per_token));
    megatron.experts_load =
        std::clamp(capacity > 0 ? capacity : assumed("busiest_experts_load"), 1.0, std::max(most, 1.0));
  }
  if (layout.experts == 1 || capacity > 0) return;
  warnings.push_back({"experts_assumed_balanced",
                      sources.tokens ? "for samples of a given length, each rank's experts are taken to get an equal "
                                       "share of the tokens; moe_expert_capacity_factor: 1 makes sure of that"
                                     : fmt::format("the busiest rank's experts are taken to get {:g} times an equal "
                                                   "share of the tokens, and can get more; "
                                                   "moe_expert_capacity_factor: 1 bounds that",
                                                   megatron.experts_load)});
}

}  // namespace memplan
