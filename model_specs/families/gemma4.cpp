#include <algorithm>
#include <cmath>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/gemma4/modeling_gemma4.py.

constexpr std::string_view kDefaults = R"({"vocab_size": 262144, "head_dim": 256, "num_key_value_heads": 4,
  "max_position_embeddings": 131072, "tie_word_embeddings": true, "sliding_window": 512})";

ExpertsSpec read_routed(const Fields& config) {
  ExpertsSpec experts = read_experts(config, "num_experts", "moe_intermediate_size");
  experts.router = ExpertsSpec::Router::scaled;
  experts.shared_width = read_mlp(config).width;
  experts.is_always_stacked = true;
  experts.has_balancing_loss = false;
  return experts;
}

// The layers that see the whole sample have wider heads, and may have fewer for keys.
void widen_full_layer(const Fields& config, AttentionSpec& attention) {
  attention.head_dim = config.count("global_head_dim", 512, kHeads);
  if (!config.flag("attention_k_eq_v")) return;
  attention.sharing = {.keys_are_values = true};
  attention.kv_heads = config.count("num_global_key_value_heads", attention.kv_heads, kHeads);
}

void share_keys(const Fields& config, ModelSpec& model) {
  const Count first = model.depth() - config.count("num_kv_shared_layers", 0, {0, model.depth() - 1});
  for (Count i = first; i < model.depth(); ++i) {
    LayerSpec& layer = model.layers[i];
    if (std::ranges::count(model.layers.begin(), model.layers.begin() + first, layer.window(), &LayerSpec::window) ==
        0) {
      config.fail("num_kv_shared_layers", "each kind of layer must come once before the layers that share keys");
    }
    std::get<AttentionSpec>(layer.mixer).sharing = {.borrows = true};
    if (!config.flag("use_double_wide_mlp")) continue;
    if (auto* mlp = std::get_if<MlpSpec>(&layer.feed_forward)) mlp->width *= 2;
    if (auto* experts = std::get_if<ExpertsSpec>(&layer.feed_forward)) experts->shared_width *= 2;
  }
}

ModelSpec gemma4_text(const Fields& config) {
  if (config.is_active("per_layer_config")) {
    config.fail("per_layer_config", "not modelled; use the config.json that the model was published with");
  }
  config.choice("use_bidirectional_attention", {"vision"});
  const bool has_experts = config.flag("enable_moe_block");
  AttentionSpec attention = read_attention(config);
  attention.sharing.emplace();
  attention.qk_norm = QkNorm::of_each_head;
  ModelSpec model =
      read_decoder(config, {.norm = NormKind::fp32_weighting,
                            .mixer = attention,
                            .feed_forward = has_experts ? FeedForwardSpec(read_routed(config)) : read_mlp(config),
                            .scales_output = true});
  std::vector<bool> slides = read_layer_types(config, "sliding_attention", 6, model.depth());
  slides.back() = false;  // configuration_gemma4.py, Gemma4TextConfig.__post_init__
  slide_layers(model, slides, config.required_count("sliding_window", kPositions));
  for (LayerSpec& layer : model.layers) {
    if (layer.window() == 0) widen_full_layer(config, std::get<AttentionSpec>(layer.mixer));
  }
  model.rotary = {.dim = attention.head_dim,
                  .differs_by_layer_kind = true,
                  .dim_of_full_layers = model.layers.back().attention()->head_dim};
  share_keys(config, model);
  model.layer_embeddings = {config.count("vocab_size_per_layer_input", 262144, kVocabulary),
                            config.count("hidden_size_per_layer_input", 256, {0, kWidth.most})};
  model.scaling = EmbeddingScaling::in_embedding;
  model.head.caps_logits = config.has("final_logit_softcapping");
  model.attention_kernels = {Attention::sdpa, Attention::eager};  // FlashAttention-2 takes no head past 256.
  // Beside experts, the feed-forward block gets the residual itself, and has its own norms.
  model.names = {.second_norm = has_experts ? nullptr : "pre_feedforward_layernorm",
                 .attention_output_norm = "post_attention_layernorm",
                 .mlp_output_norm = "post_feedforward_layernorm"};
  return model;
}

ModelSpec gemma4(const Fields& config) {
  ModelSpec model = gemma4_text(config);
  model.head.loss = LossKind::masked;
  return model;
}

// image_processing_gemma4.py scales each picture to the most patches that its tokens allow, and pads it to that many.
VisionSpec read_tower(const Fields& top) {
  const Fields config = top.section("vision_config");
  const Count merge = config.count("pooling_kernel_size", 3, {1, 8});
  const Count tokens = top.count("vision_soft_tokens_per_image", 280, {1, 1 << 14});
  return {.kind = VisionSpec::Kind::gemma4,
          .names = {.tower = "vision_tower", .blocks = "encoder.layers"},
          .norm = NormKind::fp32_weighting,
          .clips_linears = config.flag("use_clipped_linears"),
          .has_input_hook = false,
          .depth = config.count("num_hidden_layers", 16, kLayers),
          .width = config.count("hidden_size", 768, kWidth),
          .inner_width = config.count("intermediate_size", 3072, kWidth),
          .heads = config.count("num_attention_heads", 12, kHeads),
          .channels = 3,
          .patch = config.count("patch_size", 16, kPatch),
          .merge = merge,
          .positions = config.count("position_embedding_size", 10240, kPositions),
          .fixed_side = merge * static_cast<Count>(std::sqrt(static_cast<double>(tokens))),
          .padded_to = merge * merge * tokens};
}

void read_audio(const Fields& top, ModelSpec& model) {
  if (!top.has("audio_config")) return;
  const Fields config = top.section("audio_config");
  const Count width = config.count("hidden_size", 1024, kWidth);
  model.audio = {.kind = AudioSpec::Kind::conformer,
                 .depth = config.count("num_hidden_layers", 12, kLayers),
                 .width = width,
                 .inner_width = 4 * width,
                 .heads = config.count("num_attention_heads", 8, kHeads),
                 .kernel = config.count("conv_kernel_size", 5, kPatch),
                 .outputs = config.count("output_proj_dims", 1536, kWidth),
                 .subsampling_channels = read_block_indices(config, "subsampling_conv_channels", "128,32")};
  if (model.audio->subsampling_channels.size() != 2) config.fail("subsampling_conv_channels", "write two numbers");
}

}  // namespace

std::vector<Family> gemma4_families() {
  const Family text{.type = "gemma4_text",
                    .first_release = {5, 5},
                    .read = gemma4_text,
                    .defaults = kDefaults,
                    .own_keys = {{"top_k_experts", "num_experts_per_tok"}},
                    .versions = {.shares_loss_since = {5, 6}},
                    .ecosystem = {.liger = {.norms = true, .mlp = true, .norm_keeps_gradient = true},
                                  .peft_finds_experts_since = kNever}};
  Family whole = text;
  whole.type = "gemma4";
  whole.read = gemma4;
  whole.read_tower = read_tower;
  whole.read_rest = read_audio;
  return {text, whole};
}

}  // namespace memplan
