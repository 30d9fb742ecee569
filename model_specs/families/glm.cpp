// transformers/models/glm, glm4, glm4v and glm4_moe. The GLM models with remote code are in chatglm.cpp.

#include "model_specs/families/deepseek.hpp"
#include "model_specs/families/qwen2.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

namespace memplan {
namespace {

constexpr VersionLimits kVersions{.computes_rotary_tables_since = {4, 45},
                                  .shares_rotary_tables_since = {4, 45},
                                  .keeps_16_bit_logits_since = {4, 46},
                                  .calls_attention_functions_since = {4, 48},
                                  .flash_takes_grouped_heads_since = {4, 48},
                                  .layers_checkpoint_themselves_since = {4, 53}};

constexpr std::string_view kDefaults = R"({"num_key_value_heads": 2, "head_dim": 128, "partial_rotary_factor": 0.5,
  "attention_bias": true, "max_position_embeddings": 131072})";

ModelSpec with_partial_rotary(const Fields& config, bool has_qk_norm) {
  AttentionSpec attention = read_attention(config);
  attention.has_output_bias = false;
  if (has_qk_norm) attention.qk_norm = QkNorm::of_each_head;
  ModelSpec model = read_decoder(config, {.mixer = attention, .feed_forward = read_mlp(config)});
  model.rotary.kind = Rotary::Kind::partial;
  return model;
}

ModelSpec glm(const Fields& config) {
  ModelSpec model = with_partial_rotary(config, false);
  model.rotary.copies_tables = true;
  model.names.gate_up = "gate_up_proj";
  return model;
}

ModelSpec glm4(const Fields& config) {
  ModelSpec model = glm(config);
  model.names.attention_output_norm = "post_self_attn_layernorm";
  model.names.mlp_output_norm = "post_mlp_layernorm";
  return model;
}

ModelSpec glm4v(const Fields& config) {
  ModelSpec model = glm4(config);
  model.rotary.axes = 3;
  return model;
}

VisionSpec glm4v_tower(const Fields& top) {
  const Fields config = top.section("vision_config");
  if (config.flag("attention_bias")) config.fail("attention_bias", "not modelled in this tower");
  const Count patch = config.count("patch_size", 14, kPatch);
  const Count side = config.count("image_size", 336, {patch, 4096}) / patch;
  return read_qwen_tower(top,
                         {.kind = VisionSpec::Kind::glm,
                          .norm = NormKind::rms,
                          .has_gated_mlp = true,
                          .has_biases = false,
                          .has_patch_bias = true,
                          .has_input_hook = false,
                          .returns_last_hidden = true,
                          .width = config.count("hidden_size", 1536, kWidth),
                          .inner_width = config.count("out_hidden_size", 4096, kWidth),
                          .projector_width = config.count("intermediate_size", 13696, kWidth),
                          .patch = patch,
                          .positions = side * side},
                         24);
}

ModelSpec glm4_moe(const Fields& config) {
  ModelSpec model = with_partial_rotary(config, config.flag("use_qk_norm"));
  add_deepseek_experts(config, ExpertsSpec::Router::fp32_sigmoid, "Glm4MoeMoE", model);
  return model;
}

}  // namespace

std::vector<Family> glm_families() {
  return {{.type = "glm", .first_release = {4, 46}, .read = glm, .defaults = kDefaults, .versions = kVersions},
          {.type = "glm4",
           .first_release = {4, 51, 3},
           .read = glm4,
           .defaults = kDefaults,
           .versions = kVersions,
           .ecosystem = {.liger = {.loss = true, .norms = true, .mlp = true, .norm_keeps_gradient = true}}},
          {.type = "glm4v",
           .first_release = {4, 54},
           .read = glm4v,
           .read_tower = glm4v_tower,
           .defaults = kDefaults,
           .versions = kVersions},
          {.type = "glm4_moe",
           .first_release = {4, 54},
           .read = glm4_moe,
           .defaults = R"({"partial_rotary_factor": 0.5, "n_shared_experts": 1, "first_k_dense_replace": 1})",
           .versions = kVersions,
           .ecosystem = {.has_megatron_model = true}}};
}

}  // namespace memplan
