#include "model_specs/families/read_blocks.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace memplan {
namespace {

constexpr Range kExperts{1, 4096};

}  // namespace

Count read_rope_dim(const Fields& config, Count head_dim) {
  const Fields rope = config.section("rope_parameters");
  const double share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1, 0, 1), 0, 1);
  return std::max<Count>(2, round_down(static_cast<Count>(static_cast<double>(head_dim) * share), 2));
}

AttentionSpec read_attention(const Fields& config) {
  const Count hidden_size = config.required_count("hidden_size", kWidth);
  const Count heads = config.required_count("num_attention_heads", kHeads);
  return {.heads = heads,
          .kv_heads = config.count("num_key_value_heads", heads, kHeads),
          .head_dim = config.count("head_dim", hidden_size / heads, kHeads),
          .has_qkv_bias = config.flag("attention_bias"),
          .has_output_bias = config.flag("attention_bias"),
          .dropout = config.number("attention_dropout", 0, 0, 1)};
}

MlpSpec read_mlp(const Fields& config, bool has_bias) {
  return {config.required_count("intermediate_size", kWidth), has_bias};
}

ExpertsSpec read_experts(const Fields& config, const char* count_key, const char* width_key) {
  for (const char* key : {"mlp_only_layers", "router_jitter_noise"}) {
    if (config.is_active(key)) config.fail(key, "not modelled");
  }
  config.choice("decoder_sparse_step", {"1"});
  ExpertsSpec experts{.count = config.required_count(count_key, kExperts),
                      .width = config.required_count(width_key, kWidth),
                      .has_balancing_loss = config.flag("output_router_logits")};
  experts.per_token = config.required_count("num_experts_per_tok", {1, std::min<Count>(experts.count, 64)});
  experts.gates_shared = config.has("shared_expert_intermediate_size");
  experts.shared_width = experts.gates_shared ? config.required_count("shared_expert_intermediate_size", kWidth)
                                              : experts.width * config.count("n_shared_experts", 0, {0, 16});
  return experts;
}

Count read_window(const Fields& config) { return config.count("sliding_window", 0, {0, kPositions.most}); }

ModelSpec read_decoder(const Fields& config, const LayerSpec& layer) {
  config.choice(config.has("hidden_activation") ? "hidden_activation" : "hidden_act",
                {"silu", "swish", "gelu", "gelu_pytorch_tanh"});
  return {.vocabulary = config.required_count("vocab_size", kVocabulary),
          .hidden_size = config.required_count("hidden_size", kWidth),
          .context_length = config.count("max_position_embeddings", 2048, kPositions),
          .rotary = {.dim = read_rope_dim(config, std::get<AttentionSpec>(layer.mixer).head_dim)},
          .layers = std::vector(config.required_count("num_hidden_layers", kLayers), layer),
          .final_norm = layer.norm,
          .head = {.ties_embeddings = config.flag("tie_word_embeddings")}};
}

std::vector<bool> read_layer_types(const Fields& config, const std::string& other, Count period, Count layers) {
  const std::vector<std::string> types = config.list("layer_types");
  if (!types.empty() && std::ssize(types) != layers) config.fail("layer_types", "name a type for each layer");
  std::vector<bool> is_other(layers);
  for (Count layer = 0; layer < layers; ++layer) {
    is_other[layer] = types.empty() ? (layer + 1) % period != 0 : types[layer] != "full_attention";
    if (is_other[layer] && !types.empty() && types[layer] != other) {
      config.fail("layer_types", "only full_attention and " + other + " are modelled in this family");
    }
  }
  return is_other;
}

void slide_layers(ModelSpec& model, const std::vector<bool>& slides, Count window) {
  model.masks.window = window;
  for (Count i = 0; i < model.depth(); ++i) {
    std::get<AttentionSpec>(model.layers[i].mixer).window = slides[i] ? window : 0;
  }
}

void add_experts(const Fields& config, const ExpertsSpec& experts, ModelSpec& model) {
  for (Count i = config.count("first_k_dense_replace", 0, {0, kLayers.most}); i < model.depth(); ++i) {
    model.layers[i].feed_forward = experts;
  }
}

void add_listed_experts(const Fields& config, const ExpertsSpec& experts, Count dense, ModelSpec& model) {
  const std::vector<std::string> types = config.list("mlp_layer_types");
  if (!types.empty() && std::ssize(types) != model.depth()) {
    config.fail("mlp_layer_types", "name a type for each layer");
  }
  for (Count i = 0; i < model.depth(); ++i) {
    if (types.empty() ? i >= dense : types[i] == "sparse") model.layers[i].feed_forward = experts;
  }
}

std::vector<bool> read_rotating_layers(const Fields& config, Count layers) {
  const std::vector<Count> listed = read_block_indices(config, "no_rope_layers", "");
  if (!listed.empty() && std::ssize(listed) < layers) config.fail("no_rope_layers", "write a 0 or a 1 for each layer");
  const Count period = config.count("no_rope_layer_interval", 4, kLayers);
  std::vector<bool> rotates(layers);
  for (Count i = 0; i < layers; ++i) rotates[i] = listed.empty() ? (i + 1) % period != 0 : listed[i] != 0;
  return rotates;
}

std::vector<Count> read_block_indices(const Fields& config, const char* key, const char* fallback) {
  std::vector<Count> indices;
  for (const std::string& item : config.list(key, fallback)) {
    const std::optional<double> index = parse_number(item);
    if (!index || *index < 0 || *index > kLayers.most) config.fail(key, "write a list of block numbers");
    indices.push_back(static_cast<Count>(*index));
  }
  return indices;
}

}  // namespace memplan
