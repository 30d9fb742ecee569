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
  attention.has_qk_norm = true;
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
  return model;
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
           .versions = kVersions,
           .ecosystem = {.ascend_kernels = kAscend, .has_megatron_model = true}},
          {.type = "qwen3_vl_moe",
           .first_release = {4, 57},
           .read = qwen3_vl_moe,
           .read_tower = read_qwen3_tower,
           .versions = kVersions,
           .ecosystem = {.ascend_kernels = kAscendWithExperts, .has_megatron_model = true}}};
}

}  // namespace memplan
