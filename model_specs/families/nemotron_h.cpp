#include <algorithm>

#include "model_specs/families/deepseek.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/nemotron_h/modeling_nemotron_h.py. Each layer is a single block: Mamba 2, attention without
// positions, an MLP or experts.

MambaSpec read_mamba(const Fields& config) {
  const MambaSpec mamba{.heads = config.count("mamba_num_heads", 128, kHeads),
                        .head_dim = config.count("mamba_head_dim", 64, kHeads),
                        .groups = config.count("n_groups", 8, kHeads),
                        .state = config.count("ssm_state_size", 128, kHeads),
                        .kernel = config.count("conv_kernel", 4, kPatch),
                        .chunk = config.count("chunk_size", 128, kHeads),
                        .has_convolution_bias = config.flag("use_conv_bias", true)};
  if (mamba.heads % mamba.groups != 0) config.fail("n_groups", "must divide mamba_num_heads");
  return mamba;
}

ExpertsSpec read_routed(const Fields& config) {
  ExpertsSpec experts = read_deepseek_experts(config, ExpertsSpec::Router::fp32_sigmoid);
  experts.shared_width = config.required_count("moe_shared_expert_intermediate_size", kWidth);
  experts.is_gated = false;
  return experts;
}

// Checkpoints have a letter for each layer, and transformers saves a word.
std::vector<std::string> read_kinds(const Fields& config) {
  std::vector<std::string> kinds = config.list(config.has("layer_types") ? "layer_types" : "layers_block_type");
  if (kinds.empty()) {
    for (const char letter : config.text("hybrid_override_pattern")) kinds.emplace_back(1, letter);
  }
  if (kinds.empty() || std::ssize(kinds) > kLayers.most) {
    config.fail("hybrid_override_pattern", "write M, *, - or E for each layer");
  }
  return kinds;
}

LayerSpec read_layer(const Fields& config, const std::string& kind) {
  LayerSpec layer{NormKind::fp32_weighting, Absent(), Absent()};
  if (kind == "M" || kind == "mamba" || kind == "linear_attention") {
    layer.mixer = read_mamba(config);
  } else if (kind == "*" || kind == "attention" || kind == "full_attention") {
    AttentionSpec attention = read_attention(config);
    attention.rotates = attention.has_qkv_bias = attention.has_output_bias = false;
    layer.mixer = attention;
  } else if (kind == "-" || kind == "mlp") {
    layer.feed_forward = MlpSpec{.width = read_mlp(config).width, .is_gated = false};
  } else if (kind == "E" || kind == "moe") {
    layer.feed_forward = read_routed(config);
  } else {
    config.fail("hybrid_override_pattern", "only Mamba, attention, MLP and expert layers are modelled");
  }
  return layer;
}

ModelSpec nemotron_h(const Fields& config) {
  for (const char* key : {"use_bias", "mlp_bias", "moe_latent_size"}) {
    if (config.is_active(key)) config.fail(key, "not modelled");
  }
  config.choice("mlp_hidden_act", {"relu2"});
  ModelSpec model{.vocabulary = config.required_count("vocab_size", kVocabulary),
                  .hidden_size = config.required_count("hidden_size", kWidth),
                  .context_length = config.count("max_position_embeddings", 4096, kPositions),
                  .final_norm = NormKind::fp32_weighting,
                  .head = {.widens_logits = true}};
  for (const std::string& kind : read_kinds(config)) model.layers.push_back(read_layer(config, kind));
  model.names = {.embedding = "embeddings",
                 .first_norm = "norm",
                 .attention = "mixer",
                 .second_norm = "norm",
                 .mlp = "mixer",
                 .norm = "norm_f",
                 .layer_class = "NemotronHBlock",
                 .experts_class = "NemotronHMoE"};
  return model;
}

}  // namespace

std::vector<Family> nemotron_h_families() {
  return {{.type = "nemotron_h",
           .first_release = {5, 3},
           .read = nemotron_h,
           .defaults = R"({"num_key_value_heads": 8, "head_dim": 128})",
           .own_keys = {{"mamba_n_groups", "n_groups"},
                        {"mamba_d_conv", "conv_kernel"},
                        {"mamba_chunk_size", "chunk_size"},
                        {"mamba_conv_bias", "use_conv_bias"}},
           .versions = {.checkpoints_since = {5, 7}, .weighs_norms_in_fp32_since = {5, 18}},
           .ecosystem = {.peft_finds_experts_since = kNever}}};
}

}  // namespace memplan
