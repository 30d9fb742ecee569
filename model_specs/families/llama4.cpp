#include <algorithm>
#include <cmath>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/llama4/modeling_llama4.py. Most layers attend within chunks, and the others have no positions.

constexpr std::string_view kDefaults = R"({"num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192,
  "num_experts_per_tok": 1, "intermediate_size_mlp": 16384})";

void add_routed(const Fields& config, ModelSpec& model) {
  ExpertsSpec experts = read_experts(config, "num_local_experts", "intermediate_size");
  experts.router = ExpertsSpec::Router::dense;
  experts.shared_width = experts.width;
  experts.is_always_stacked = true;
  experts.has_balancing_loss = false;
  const std::vector<Count> listed = read_block_indices(config, "moe_layers", "");
  const Count step = config.count("interleave_moe_layer_step", 1, kLayers);
  for (Count i = 0; i < model.depth(); ++i) {
    if (config.has("moe_layers") ? std::ranges::count(listed, i) > 0 : (i + 1) % step == 0) {
      model.layers[i].feed_forward = experts;
    }
  }
}

ModelSpec llama4_text(const Fields& config) {
  AttentionSpec usual = read_attention(config);
  usual.softmax = SoftmaxKind::plain;
  ModelSpec model = read_decoder(
      config, {.mixer = usual, .feed_forward = MlpSpec{config.required_count("intermediate_size_mlp", kWidth)}});
  const std::vector<bool> rotates = read_rotating_layers(config, model.depth());
  // A chunk needs a mask from the same length on as a window does.
  slide_layers(model, rotates, config.count("attention_chunk_size", 0, kPositions));
  for (Count i = 0; i < model.depth(); ++i) {
    auto& attention = std::get<AttentionSpec>(model.layers[i].mixer);
    attention.rotates = rotates[i];
    if (rotates[i] && config.flag("use_qk_norm", true)) attention.qk_norm = QkNorm::after_rotation;
    if (!rotates[i] && (!config.has("attn_temperature_tuning") || config.is_active("attn_temperature_tuning"))) {
      attention.query_scaling = QueryScaling::in_fp32;
    }
  }
  add_routed(config, model);
  model.rotary.kind = Rotary::Kind::complex;
  model.attention_kernels = {Attention::sdpa, Attention::eager};
  model.names = {.mlp = "feed_forward", .experts_class = "Llama4TextMoe"};
  return model;
}

VisionSpec read_tower(const Fields& top) {
  const Fields config = top.section("vision_config");
  VisionSpec tower{.kind = VisionSpec::Kind::llama4,
                   .names = {.tower = "vision_model",
                             .blocks = "model.layers",
                             .first_norm = "input_layernorm",
                             .second_norm = "post_attention_layernorm",
                             .attention = "self_attn",
                             .projections = {"q_proj", "k_proj", "v_proj", "o_proj"}},
                   .depth = config.count("num_hidden_layers", 34, kLayers),
                   .width = config.required_count("hidden_size", kWidth),
                   .inner_width = config.count("intermediate_size", 5632, kWidth),
                   .projector_width = config.count("projector_output_dim", 4096, kWidth),
                   .heads = config.count("num_attention_heads", 16, kHeads),
                   .channels = config.count("num_channels", 3, kPatch),
                   .patch = config.count("patch_size", 14, kPatch),
                   .merge = std::lround(1 / config.number("pixel_shuffle_ratio", 0.5, 0.125, 1)),
                   .most_tiles = 16};  // image_processing_llama4.py, `max_patches`
  tower.fixed_side = config.count("image_size", 448, {tower.patch * tower.merge, 4096}) / tower.patch;
  return tower;
}

// Llama4ForConditionalGeneration has a whole language model inside it, head and all.
void name_parts(const Fields& /*top*/, ModelSpec& model) {
  model.names.composite = "";
  model.names.decoder = "language_model.model";
  model.names.head = "language_model.lm_head";
  model.head.loss = LossKind::masked_unwidened;
}

}  // namespace

std::vector<Family> llama4_families() {
  const Family text{.type = "llama4_text",
                    .first_release = {4, 51},
                    .read = llama4_text,
                    .defaults = kDefaults,
                    // Before Llama4Router, the router took an adapter, and at first the masks were made otherwise.
                    .versions = {.shares_loss_since = {5, 17}, .modelled_since = {4, 54}},
                    .ecosystem = {.peft_targets = "q_proj,v_proj", .peft_finds_experts_since = kNever}};
  Family whole = text;
  whole.type = "llama4";
  whole.read_tower = read_tower;
  whole.read_rest = name_parts;
  return {text, whole};
}

}  // namespace memplan
