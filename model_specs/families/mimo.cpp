#include <algorithm>

#include "model_specs/families/deepseek.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/mimo_v2_flash. Its config class does not read the checkpoint's `hybrid_layer_pattern`,
// `moe_layer_freq` or `swa_*`, and builds the same layers from rules of its own.

ModelSpec mimo_v2_flash(const Fields& config) {
  AttentionSpec usual = read_attention(config);
  usual.value_dim = config.count("v_head_dim", 128, kHeads);
  usual.softmax = SoftmaxKind::shifted;
  usual.has_output_bias = false;
  ModelSpec model = read_decoder(config, {.mixer = usual, .feed_forward = read_mlp(config)});
  std::vector<bool> slides = read_layer_types(config, "sliding_attention", 6, model.depth());
  if (!config.has("layer_types")) slides.front() = false;
  slide_layers(model, slides, config.required_count("sliding_window", kPositions));
  for (LayerSpec& layer : model.layers) {
    auto& attention = std::get<AttentionSpec>(layer.mixer);
    attention.has_sinks = attention.window > 0;
    attention.kv_heads *= attention.has_sinks ? 2 : 1;
  }
  add_listed_experts(config, read_deepseek_experts(config, ExpertsSpec::Router::fp32_sigmoid), 1, model);
  model.rotary.kind = Rotary::Kind::partial;
  model.rotary.differs_by_layer_kind = true;
  model.attention_kernels = {Attention::eager};  // Neither SDPA nor FlashAttention-2 has sinks.
  model.names.experts_class = "MiMoV2FlashMoE";
  return model;
}

}  // namespace

std::vector<Family> mimo_families() {
  return {{.type = "mimo_v2_flash",
           .first_release = {5, 13},
           .read = mimo_v2_flash,
           .defaults = R"({"num_key_value_heads": 4, "head_dim": 192, "sliding_window": 128,
             "partial_rotary_factor": 0.334})",
           .ecosystem = {.peft_finds_experts_since = kNever}}};
}

}  // namespace memplan
