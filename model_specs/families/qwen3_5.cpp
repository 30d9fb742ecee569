// transformers/models/qwen3_next, qwen3_5 and qwen3_5_moe. Most of their layers have the gated delta rule in place of
// attention. They came after all of transformers' changes in VersionLimits.

#include "model_specs/families/qwen2.hpp"
#include "model_specs/families/qwen3.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

namespace memplan {
namespace {

constexpr std::string_view kDefaults = R"({"head_dim": 256, "partial_rotary_factor": 0.25, "intermediate_size": 1})";

constexpr LigerParts kLiger{.loss = true, .norms = true, .mlp = true, .norm_keeps_gradient = true};
constexpr FusedKernels kAscend{.norms = true, .rotary = true};

DeltaRuleSpec read_delta_rule(const Fields& config) {
  const DeltaRuleSpec rule{.key_heads = config.count("linear_num_key_heads", 16, kHeads),
                           .value_heads = config.count("linear_num_value_heads", 32, kHeads),
                           .key_dim = config.count("linear_key_head_dim", 128, kHeads),
                           .value_dim = config.count("linear_value_head_dim", 128, kHeads),
                           .kernel = config.count("linear_conv_kernel_dim", 4, kPatch)};
  if (rule.value_heads % rule.key_heads != 0) config.fail("linear_num_key_heads", "must divide linear_num_value_heads");
  return rule;
}

ModelSpec hybrid(const Fields& config, bool joins_projections) {
  AttentionSpec attention = read_attention(config);
  attention.qk_norm = QkNorm::of_each_head;
  attention.gates_output = attention.has_own_cache = true;
  DeltaRuleSpec rule = read_delta_rule(config);
  rule.joins_projections = joins_projections;

  ModelSpec model = read_decoder(config, {NormKind::fp32_throughout, attention, read_mlp(config)});
  model.rotary.kind = Rotary::Kind::partial;
  const std::vector<bool> is_linear =
      read_layer_types(config, "linear_attention", config.count("full_attention_interval", 4, kLayers), model.depth());
  for (Count i = 0; i < model.depth(); ++i) {
    if (is_linear[i]) model.layers[i].mixer = rule;
  }
  return model;
}

ModelSpec qwen3_next(const Fields& config) {
  ModelSpec model = hybrid(config, true);
  add_qwen_experts(config, "Qwen3NextSparseMoeBlock", model);
  return model;
}

ModelSpec qwen3_5(const Fields& config) { return hybrid(config, false); }

ModelSpec qwen3_5_moe(const Fields& config) {
  ModelSpec model = qwen3_5(config);
  add_qwen_experts(config, "Qwen3_5MoeSparseMoeBlock", model);
  return model;
}

VisionSpec tower_without_deepstack(const Fields& top) {
  VisionSpec tower = read_qwen3_tower(top);
  tower.deepstack_blocks.clear();
  return tower;
}

}  // namespace

std::vector<Family> qwen3_5_families() {
  return {{.type = "qwen3_next",
           .first_release = {4, 57},
           .read = qwen3_next,
           .defaults = kDefaults,
           .ecosystem = {.liger = kLiger,
                         .ascend_kernels = {.norms = true, .rotary = true, .swiglu = true},
                         .has_megatron_model = true}},
          {.type = "qwen3_5",
           .first_release = {5, 2},
           .read = qwen3_5,
           .read_tower = tower_without_deepstack,
           .defaults = kDefaults,
           .versions = {.liger_adds_rotary_in = Version{0, 8, 6}},
           .ecosystem = {.liger = kLiger,
                         .ascend_kernels = kAscend,
                         .has_megatron_model = true,
                         .fsdp_units = "Qwen3_5DecoderLayer,Qwen3_5VisionBlock",
                         .names_its_units_since = {5, 3}},
           .passes_3d_positions = true},
          {.type = "qwen3_5_moe",
           .first_release = {5, 2},
           .read = qwen3_5_moe,
           .read_tower = tower_without_deepstack,
           .defaults = kDefaults,
           .ecosystem = {.ascend_kernels = kAscend,
                         .has_megatron_model = true,
                         .fsdp_units = "Qwen3_5MoeDecoderLayer,Qwen3_5MoeVisionBlock",
                         .names_its_units_since = {5, 3}},
           .passes_3d_positions = true}};
}

}  // namespace memplan
