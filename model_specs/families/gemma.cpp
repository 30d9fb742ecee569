// transformers/models/gemma, gemma2 and gemma3, with the tower of siglip/modeling_siglip.py.

#include <cmath>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

namespace memplan {
namespace {

constexpr VersionLimits kGemmaVersions{.computes_rotary_tables_since = {4, 38},
                                       .shares_rotary_tables_since = {4, 48},
                                       .keeps_16_bit_logits_since = {4, 46},
                                       .calls_attention_functions_since = {4, 48},
                                       .flash_takes_grouped_heads_since = {4, 48},
                                       .layers_checkpoint_themselves_since = {4, 53}};

constexpr VersionLimits kVersions{.computes_rotary_tables_since = {4, 42},
                                  .shares_rotary_tables_since = {4, 48},
                                  .keeps_16_bit_logits_since = {4, 46},
                                  .calls_attention_functions_since = {4, 48},
                                  .flash_takes_grouped_heads_since = {4, 48},
                                  .layers_checkpoint_themselves_since = {4, 53}};

constexpr std::string_view kGemma2Defaults = R"({"head_dim": 256, "tie_word_embeddings": true, "sliding_window": 4096,
  "attn_logit_softcapping": 50, "final_logit_softcapping": 30})";
constexpr std::string_view kGemma3Defaults = R"({"vocab_size": 262208, "num_attention_heads": 8,
  "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
  "sliding_window": 4096, "sliding_window_pattern": 6})";

constexpr LigerParts kLiger{.loss = true,
                            .norms = true,
                            .rotary = true,
                            .mlp = true,
                            .norm_keeps_gradient = true,
                            .patches_built_qk_norms = true};

ModelSpec with_attention(const Fields& config, const AttentionSpec& attention) {
  ModelSpec model = read_decoder(config, {NormKind::fp32_throughout, attention, read_mlp(config)});
  model.scaling = EmbeddingScaling::in_decoder;
  return model;
}

ModelSpec gemma(const Fields& config) { return with_attention(config, read_attention(config)); }

// From Gemma 2 on, most layers slide, each block has a norm on both sides, and the logits may be capped.
ModelSpec with_windows(const Fields& config, const AttentionSpec& attention) {
  ModelSpec model = with_attention(config, attention);
  const Count period = config.count("sliding_window_pattern", 2, kLayers);
  slide_layers(model, read_layer_types(config, "sliding_attention", period, model.depth()),
               config.required_count("sliding_window", kPositions));
  model.names = {.second_norm = "pre_feedforward_layernorm",
                 .attention_output_norm = "post_attention_layernorm",
                 .mlp_output_norm = "post_feedforward_layernorm"};
  model.head.caps_logits = config.has("final_logit_softcapping");
  return model;
}

ModelSpec gemma2(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.caps_scores = config.has("attn_logit_softcapping");
  return with_windows(config, attention);
}

ModelSpec gemma3_text(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.qk_norm = QkNorm::of_each_head;
  ModelSpec model = with_windows(config, attention);
  model.rotary.differs_by_layer_kind = true;
  model.scaling = EmbeddingScaling::in_embedding;
  return model;
}

ModelSpec gemma3(const Fields& config) {
  ModelSpec model = gemma3_text(config);
  model.head.caps_logits = false;
  model.head.loss = LossKind::masked;
  model.masks.is_always_made = true;  // An image's tokens all see each other.
  return model;
}

VisionSpec siglip(const Fields& top) {
  const Fields config = top.section("vision_config");
  if (config.flag("vision_use_head", true)) config.fail("vision_use_head", "a pooling head is not modelled");
  VisionSpec tower{.kind = VisionSpec::Kind::siglip,
                   .names = {.tower = "vision_tower",
                             .blocks = "encoder.layers",
                             .first_norm = "layer_norm1",
                             .second_norm = "layer_norm2",
                             .attention = "self_attn",
                             .projections = {"q_proj", "k_proj", "v_proj", "out_proj"}},
                   .has_patch_bias = true,
                   .depth = config.count("num_hidden_layers", 12, kLayers),
                   .width = config.required_count("hidden_size", kWidth),
                   .inner_width = config.required_count("intermediate_size", kWidth),
                   .heads = config.count("num_attention_heads", 12, kHeads),
                   .channels = config.count("num_channels", 3, kPatch),
                   .patch = config.count("patch_size", 16, kPatch)};
  tower.fixed_side = config.count("image_size", 224, {tower.patch, 4096}) / tower.patch;
  tower.positions = tower.fixed_side * tower.fixed_side;
  tower.merge = tower.fixed_side / std::lround(std::sqrt(top.count("mm_tokens_per_image", 256, {1, tower.positions})));
  return tower;
}

VersionLimits with_own_loss_until(Version first_without) {
  VersionLimits limits = kVersions;
  limits.shares_loss_since = first_without;
  return limits;
}

VersionLimits without_sdpa_since(Version first) {
  VersionLimits limits = kVersions;
  limits.refuses_sdpa_since = first;
  return limits;
}

}  // namespace

std::vector<Family> gemma_families() {
  return {{.type = "gemma",
           .first_release = {4, 38},
           .read = gemma,
           .defaults = R"({"head_dim": 256, "tie_word_embeddings": true})",
           .versions = kGemmaVersions,
           .ecosystem = {.liger = kWholeLiger, .ascend_kernels = {.norms = true}, .peft_targets = "q_proj,v_proj"}},
          {.type = "gemma2",
           .first_release = {4, 42},
           .read = gemma2,
           .defaults = kGemma2Defaults,
           .versions = without_sdpa_since({5, 21}),
           .ecosystem = {.liger = kLiger, .peft_targets = "q_proj,v_proj"}},
          {.type = "gemma3_text",
           .first_release = {4, 50},
           .read = gemma3_text,
           .defaults = kGemma3Defaults,
           .versions = kVersions,
           .ecosystem = {.liger = kLiger,
                         .fsdp_units = "Gemma3DecoderLayer",
                         .names_its_units_since = {5, 15},
                         .peft_targets = "q_proj,v_proj"}},
          {.type = "gemma3",
           .first_release = {4, 50},
           .read = gemma3,
           .read_tower = siglip,
           .defaults = kGemma3Defaults,
           .versions = with_own_loss_until({5, 17}),
           .ecosystem = {.liger = kLiger}}};
}

}  // namespace memplan
