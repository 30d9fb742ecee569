#include <algorithm>

#include "model_specs/families/mistral.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/mistral3 and ministral3, with the tower of pixtral/modeling_pixtral.py. Mistral Small 3,
// Magistral, Devstral and Ministral 3 are of these.

ModelSpec ministral3(const Fields& config) {
  ModelSpec model = read_mistral(config, Projections::separate, 0);
  for (LayerSpec& layer : model.layers) std::get<AttentionSpec>(layer.mixer).query_scaling = QueryScaling::in_own_dtype;
  return model;
}

VisionSpec pixtral(const Fields& top) {
  if (top.flag("multimodal_projector_bias")) top.fail("multimodal_projector_bias", "not modelled");
  top.choice("vision_feature_layer", {"-1"});
  const Fields config = top.section("vision_config");
  VisionSpec tower{.kind = VisionSpec::Kind::pixtral,
                   .names = {.tower = "vision_tower",
                             .blocks = "transformer.layers",
                             .first_norm = "attention_norm",
                             .second_norm = "ffn_norm",
                             .attention = "attention",
                             .projections = {"q_proj", "k_proj", "v_proj", "o_proj"},
                             .mlp = "feed_forward"},
                   .norm = NormKind::rms,
                   .has_gated_mlp = true,
                   .has_biases = false,
                   .depth = config.count("num_hidden_layers", 24, kLayers),
                   .width = config.count("hidden_size", 1024, kWidth),
                   .inner_width = config.count("intermediate_size", 4096, kWidth),
                   .heads = config.count("num_attention_heads", 16, kHeads),
                   .channels = config.count("num_channels", 3, kPatch),
                   .patch = config.count("patch_size", 14, kPatch),
                   .merge = top.count("spatial_merge_size", 2, {1, 8})};
  tower.most_side = config.count("image_size", 1540, {tower.patch * tower.merge, 4096}) / tower.patch;
  return tower;
}

}  // namespace

std::vector<Family> mistral3_families() {
  return {{.type = "ministral3",
           .first_release = {5},
           .read = ministral3,
           .defaults = R"({"num_key_value_heads": 8, "head_dim": 128})"},
          {.type = "mistral3",
           .first_release = {4, 50},
           .read = nullptr,
           .read_tower = pixtral,
           // At first it had a loss of its own, and its tower had no SDPA.
           .versions = {.layers_checkpoint_themselves_since = {4, 53}, .modelled_since = {4, 52}},
           .decoders = {"mistral", "ministral3"}}};
}

}  // namespace memplan
