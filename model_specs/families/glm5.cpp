#include <algorithm>

#include "model_specs/families/deepseek.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/glm4_moe_lite (GLM-4.7-Flash) and glm_moe_dsa (GLM-5). Both have DeepSeek-V3's layers.

ModelSpec with_experts(const Fields& config, Count dense, const char* experts_class) {
  ModelSpec model = with_latent_attention(
      config, config.flag("rope_interleave", true) ? Rotary::Kind::reordered : Rotary::Kind::halves);
  add_listed_experts(config, read_deepseek_experts(config, ExpertsSpec::Router::fp32_sigmoid), dense, model);
  model.names.experts_class = experts_class;
  return model;
}

ModelSpec glm4_moe_lite(const Fields& config) { return with_experts(config, 1, "Glm4MoeLiteMoE"); }

ModelSpec glm_moe_dsa(const Fields& config) {
  if (config.has("index_topk_pattern") || config.count("index_topk_freq", 1) > 1 ||
      std::ranges::count(config.list("indexer_types"), "shared") > 0) {
    config.fail("indexer_types", "layers that share an indexer are not modelled");
  }
  config.required_count("q_lora_rank", kWidth);
  ModelSpec model = with_experts(config, config.count("first_k_dense_replace", 3, {0, kLayers.most}), "GlmMoeDsaMoE");
  const IndexerSpec indexer{.heads = config.count("index_n_heads", 32, kHeads),
                            .head_dim = config.count("index_head_dim", 128, {model.rotary.dim + 1, kHeads.most}),
                            .kept = config.count("index_topk", 2048, kPositions)};
  for (LayerSpec& layer : model.layers) std::get<AttentionSpec>(layer.mixer).latent.value().indexer = indexer;
  model.attention_kernels = {Attention::sdpa, Attention::eager};
  return model;
}

}  // namespace

std::vector<Family> glm5_families() {
  return {{.type = "glm4_moe_lite",
           .first_release = {5},
           .read = glm4_moe_lite,
           .defaults = R"({"q_lora_rank": 768, "n_shared_experts": 1})"},
          {.type = "glm_moe_dsa",
           .first_release = {5, 2},
           .read = glm_moe_dsa,
           .defaults = R"({"q_lora_rank": 2048, "n_shared_experts": 1})"}};
}

}  // namespace memplan
