#include "model_specs/families/qwen3.hpp"

#include "model_specs/families/qwen2.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

// transformers/models/qwen3, qwen3_moe, qwen3_vl and qwen3_vl_moe. They add norms of the queries and keys to Qwen2.

namespace memplan {
namespace {

constexpr VersionLimits kVersions{.computes_rotary_tables_since = {4, 45},
                                  .shares_rotary_tables_since = {4, 45},
                                  .keeps_16_bit_logits_since = {4, 46},
                                  .calls_attention_functions_since = {4, 48},
                                  .flash_takes_grouped_heads_since = {4, 48},
                                  .layers_checkpoint_themselves_since = {4, 53}};

constexpr std::string_view kDefaults = R"({"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128})";

constexpr FusedKernels kAscend{.norms = true, .rotary = true, .swiglu = true};
constexpr FusedKernels kAscendWithExperts{.norms = true, .rotary = true, .swiglu = true, .experts = true};

ModelSpec qwen3(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.qk_norm = QkNorm::of_each_head;
  return read_qwen_decoder(config, attention);
}

ModelSpec qwen3_moe(const Fields& config) {
  ModelSpec model = qwen3(config);
  add_qwen_experts(config, "Qwen3MoeSparseMoeBlock", model);
  return model;
}

ModelSpec qwen3_vl_moe(const Fields& config) {
  ModelSpec model = qwen3(config);
  add_qwen_experts(config, "Qwen3VLMoeTextSparseMoeBlock", model);
  for (LayerSpec& layer : model.layers) {
    if (auto* experts = std::get_if<ExpertsSpec>(&layer.feed_forward)) experts->is_always_stacked = true;
  }
  return model;
}

// Liger's transformers/monkey_patch.py, apply_liger_kernel_to_qwen3_vl and apply_liger_kernel_to_qwen3_vl_moe.
constexpr LigerParts kLigerWithTower{.loss = true, .norms = true, .patches_built_qk_norms = true};

VersionLimits versions_with_tower(std::optional<Version> liger_adds_mlp_in) {
  VersionLimits limits = kVersions;
  limits.liger_adds_rotary_in = limits.liger_knows_it_since = {0, 6, 4};
  limits.views_stacked_experts_since = {5};
  limits.liger_adds_mlp_in = liger_adds_mlp_in;
  return limits;
}

}  // namespace

VisionSpec read_qwen3_tower(const Fields& top) {
  const Fields config = top.section("vision_config");
  return read_qwen_tower(top,
                         {.names = {.mlp_layers = "linear_fc", .merger_norm = "norm", .merger_layers = "linear_fc"},
                          .has_patch_bias = true,
                          .has_input_hook = false,
                          .returns_last_hidden = true,
                          .width = config.required_count("hidden_size", kWidth),
                          .inner_width = config.required_count("intermediate_size", kWidth),
                          .patch = config.count("patch_size", 16, kPatch),
                          .positions = config.count("num_position_embeddings", 2304, kPositions),
                          .deepstack_blocks = read_block_indices(config, "deepstack_visual_indexes", "8,16,24")},
                         27);
}

std::vector<Family> qwen3_families() {
  return {{.type = "qwen3",
           .first_release = {4, 51},
           .read = qwen3,
           .defaults = kDefaults,
           .versions = kVersions,
           .ecosystem = {.liger = kWholeLiger,
                         .ascend_kernels = kAscend,
                         .has_megatron_model = true,
                         .has_unsloth_model = true,
                         .peft_targets = "q_proj,v_proj"}},
          {.type = "qwen3_moe",
           .first_release = {4, 51},
           .read = qwen3_moe,
           .defaults = R"({"num_key_value_heads": 4})",
           .versions = kVersions,
           .ecosystem = {.liger = kWholeLiger, .ascend_kernels = kAscendWithExperts, .has_megatron_model = true}},
          {.type = "qwen3_vl",
           .first_release = {4, 57},
           .read = qwen3,
           .read_tower = read_qwen3_tower,
           .defaults = kDefaults,
           .versions = versions_with_tower(std::nullopt),
           .ecosystem = {.liger = kLigerWithTower, .ascend_kernels = kAscend, .has_megatron_model = true}},
          {.type = "qwen3_vl_moe",
           .first_release = {4, 57},
           .read = qwen3_vl_moe,
           .read_tower = read_qwen3_tower,
           .versions = versions_with_tower(Version{0, 8}),
           .ecosystem = {.liger = kLigerWithTower, .ascend_kernels = kAscendWithExperts, .has_megatron_model = true}}};
}

}  // namespace memplan
