#include <algorithm>
#include <cmath>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// InternVL comes in two forms: transformers/models/internvl, whose checkpoints end in `-hf`, and the original with
// modeling_internvl_chat.py in the checkpoint's folder. Both put InternViT before a decoder of another family.

// transformers writes a side as a pair.
Count read_side(const Fields& config, const char* key, const char* fallback) {
  const std::vector<Count> sides = read_block_indices(config, key, fallback);
  if (sides.empty() || sides.front() < 1) config.fail(key, "write a number of pixels");
  return sides.front();
}

VisionSpec read_tower(const Fields& top, VisionSpec::Names names) {
  const Fields config = top.section("vision_config");
  for (const char* key : {"use_qk_norm", "qk_normalization"}) {
    if (config.flag(key)) config.fail(key, "the tower with 6B parameters is not modelled");
  }
  config.choice("norm_type", {"layer_norm"});
  VisionSpec tower{.kind = VisionSpec::Kind::intern,
                   .names = std::move(names),
                   .has_patch_bias = true,
                   .scales_updates = true,
                   .depth = config.count("num_hidden_layers", 24, kLayers),
                   .width = config.count("hidden_size", 1024, kWidth),
                   .inner_width = config.count("intermediate_size", 4096, kWidth),
                   .heads = config.count("num_attention_heads", 16, kHeads),
                   .channels = config.count("num_channels", 3, kPatch),
                   .patch = read_side(config, "patch_size", "14"),
                   .merge = std::lround(1 / top.number("downsample_ratio", 0.5, 0.125, 1)),
                   .most_tiles = top.count("max_dynamic_patch", 12, kPatch)};
  tower.fixed_side = read_side(config, "image_size", "448") / tower.patch;
  if (tower.fixed_side < tower.merge) config.fail("image_size", "too small for one token");
  return tower;
}

VisionSpec transformers_tower(const Fields& top) {
  return read_tower(top, {.tower = "vision_tower",
                          .blocks = "encoder.layer",
                          .first_norm = "layernorm_before",
                          .second_norm = "layernorm_after",
                          .attention = "attention",
                          .projections = {"q_proj", "k_proj", "v_proj", "projection_layer"}});
}

VisionSpec original_tower(const Fields& top) {
  return read_tower(top, {.tower = "vision_model", .blocks = "encoder.layers"});
}

// ms-swift calls the language model's own `forward`, and so gets its loss. InternVLChatModel.__init__ gives both parts
// FlashAttention if it is installed, and else eager attention.
void take_remote_code(const Fields& /*top*/, ModelSpec& model) {
  // The checkpoint's copy of modeling_internlm2.py is older than InternLM's.
  model.rotary.is_cached_by_each_layer = model.uses_remote_code;
  model.attention_kernels = {Attention::eager, Attention::flash};
  model.uses_remote_code = true;
  model.names.composite = "";
  model.names.decoder = "language_model.model";
}

}  // namespace

std::vector<Family> internvl_families() {
  return {{.type = "internvl",
           .first_release = {4, 52},
           .read = nullptr,
           .read_tower = transformers_tower,
           .decoders = {"qwen2", "qwen3", "qwen3_moe", "llama"}},
          {.type = "internvl_chat",
           .read = nullptr,
           .read_tower = original_tower,
           .read_rest = take_remote_code,
           .decoder_key = "llm_config",
           .decoders = {"internlm2", "qwen2", "qwen3", "qwen3_moe", "llama", "phi3"}}};
}

}  // namespace memplan
