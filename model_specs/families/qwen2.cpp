#include "model_specs/families/qwen2.hpp"

#include <algorithm>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

// transformers/models/qwen2, qwen2_moe, qwen2_vl and qwen2_5_vl.

namespace memplan {
namespace {

constexpr VersionLimits kVersions{.computes_rotary_tables_since = {4, 45},
                                  .shares_rotary_tables_since = {4, 45},
                                  .keeps_16_bit_logits_since = {4, 46},
                                  .calls_attention_functions_since = {4, 48},
                                  .flash_takes_grouped_heads_since = {4, 48},
                                  .layers_checkpoint_themselves_since = {4, 53}};

constexpr VersionLimits vision_versions(Version keeps_last_logits_since) {
  return {.computes_rotary_tables_since = {4, 45},
          .shares_rotary_tables_since = {4, 45},
          .keeps_16_bit_logits_since = {4, 46},
          .calls_attention_functions_since = {4, 53},
          .flash_takes_grouped_heads_since = {4, 53},
          .layers_checkpoint_themselves_since = {4, 53},
          .keeps_last_logits_since = keeps_last_logits_since,
          .liger_adds_norms_in = Version{0, 8, 5}};
}

constexpr std::string_view kDefaults = R"({"num_key_value_heads": 32, "sliding_window": 4096})";

ModelSpec with_biases(const Fields& config, bool has_qkv_bias) {
  AttentionSpec attention = read_attention(config);
  attention.has_qkv_bias = has_qkv_bias;
  attention.has_output_bias = false;
  return read_qwen_decoder(config, attention);
}

ModelSpec qwen2(const Fields& config) { return with_biases(config, true); }

ModelSpec qwen2_moe(const Fields& config) {
  ModelSpec model = with_biases(config, config.flag("qkv_bias", true));
  add_qwen_experts(config, "Qwen2MoeSparseMoeBlock", model);
  model.masks.builds_sliding = true;
  return model;
}

VisionSpec qwen2_tower(const Fields& top) {
  const Fields config = top.section("vision_config");
  const Count width = config.count("embed_dim", 1280, kWidth);
  return read_qwen_tower(top,
                         {.activation = Activation::quick_gelu,
                          .width = width,
                          .inner_width = width * config.count("mlp_ratio", 4, {1, 16}),
                          .patch = config.count("patch_size", 14, kPatch)},
                         32);
}

}  // namespace

ModelSpec read_qwen_decoder(const Fields& config, const AttentionSpec& attention) {
  ModelSpec model = read_decoder(config, {.mixer = attention, .feed_forward = read_mlp(config)});
  const Count window = model.masks.declared_window = read_window(config);
  if (!config.flag("use_sliding_window") || window == 0) return model;
  std::vector<bool> slides = read_layer_types(config, "sliding_attention", 1, model.depth());
  if (!config.has("layer_types")) {
    const Count first = config.count("max_window_layers", 28, {0, model.depth() + kLayers.most});
    std::fill(slides.begin() + std::min(first, model.depth()), slides.end(), true);
  }
  slide_layers(model, slides, window);
  return model;
}

void add_qwen_experts(const Fields& config, const char* experts_class, ModelSpec& model) {
  if (model.masks.window > 0) config.fail("use_sliding_window", "not modelled in a mixture of experts");
  ExpertsSpec experts = read_experts(config, config.has("num_local_experts") ? "num_local_experts" : "num_experts",
                                     "moe_intermediate_size");
  experts.comes_before_router = !experts.gates_shared;
  experts.casts_scores = true;
  add_experts(config, experts, model);
  model.names.experts_class = experts_class;
}

VisionSpec read_qwen_tower(const Fields& top, VisionSpec tower, Count usual_depth) {
  const Fields config = top.section("vision_config");
  tower.depth = config.count("depth", usual_depth, kLayers);
  tower.heads = config.count("num_heads", 16, kHeads);
  tower.channels = config.count("in_channels", 3, kPatch);
  tower.frames = config.count("temporal_patch_size", 2, {1, 16});
  tower.merge = config.count("spatial_merge_size", 2, {1, 8});
  return tower;
}

ModelSpec qwen2_vl(const Fields& config) {
  ModelSpec model = qwen2(config);
  model.rotary.axes = 3;
  model.rotary.copies_tables = true;
  return model;
}

VisionSpec qwen2_5_tower(const Fields& top) {
  const Fields config = top.section("vision_config");
  const Count patch = config.count("patch_size", 14, kPatch);
  return read_qwen_tower(top,
                         {.norm = NormKind::rms,
                          .has_gated_mlp = true,
                          .width = config.required_count("hidden_size", kWidth),
                          .inner_width = config.required_count("intermediate_size", kWidth),
                          .patch = patch,
                          .window = config.count("window_size", 112, {patch, 4096}) / patch,
                          .full_attention_blocks = read_block_indices(config, "fullatt_block_indexes", "7,15,23,31")},
                         32);
}

std::vector<Family> qwen2_families() {
  return {{.type = "qwen2",
           .first_release = {4, 37},
           .read = qwen2,
           .defaults = kDefaults,
           .versions = kVersions,
           .ecosystem = {.liger = kWholeLiger,
                         .has_megatron_model = true,
                         .has_unsloth_model = true,
                         .peft_targets = "q_proj,v_proj"}},
          {.type = "qwen2_moe",
           .first_release = {4, 40},
           .read = qwen2_moe,
           .defaults = R"({"num_key_value_heads": 16, "shared_expert_intermediate_size": 5632})",
           .versions = kVersions,
           .ecosystem = {.peft_finds_experts_since = {0, 22}}},
          {.type = "qwen2_vl",
           .first_release = {4, 45},
           .read = qwen2_vl,
           .read_tower = qwen2_tower,
           .defaults = kDefaults,
           .versions = vision_versions({5}),
           .ecosystem = {.liger = {.loss = true, .layer_norms = true, .rotary = true, .mlp = true},
                         .takes_liger_cross_entropy = false,
                         .ascend_kernels = {.norms = true},
                         .has_megatron_model = true}},
          {.type = "qwen2_5_vl",
           .first_release = {4, 49},
           .read = qwen2_vl,
           .read_tower = qwen2_5_tower,
           .defaults = kDefaults,
           .versions = vision_versions({4, 54}),
           .ecosystem = {.liger = {.loss = true, .rotary = true, .mlp = true},
                         .takes_liger_cross_entropy = false,
                         .has_megatron_model = true}}};
}

}  // namespace memplan
