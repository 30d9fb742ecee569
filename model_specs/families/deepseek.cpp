#include "model_specs/families/deepseek.hpp"

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

// transformers/models/deepseek_v2 and deepseek_v3: latent attention, and experts beside shared ones.

namespace memplan {
namespace {

// Before transformers had these models, their remote code ran. It was copied from the models of its day.
constexpr VersionLimits kVersions{.computes_rotary_tables_since = {4, 45},
                                  .shares_rotary_tables_since = {4, 45},
                                  .keeps_16_bit_logits_since = {4, 46},
                                  .calls_attention_functions_since = {4, 48},
                                  .flash_takes_grouped_heads_since = {4, 48},
                                  .layers_checkpoint_themselves_since = {4, 53}};

ModelSpec deepseek_v2(const Fields& config) {
  ModelSpec model = with_latent_attention(config, Rotary::Kind::complex);
  add_deepseek_experts(config, ExpertsSpec::Router::fp32_linear, "DeepseekV2Moe", model);
  return model;
}

ModelSpec deepseek_v3(const Fields& config) {
  ModelSpec model = with_latent_attention(
      config, config.flag("rope_interleave", true) ? Rotary::Kind::reordered : Rotary::Kind::halves);
  add_deepseek_experts(config, ExpertsSpec::Router::fp32_sigmoid, "DeepseekV3MoE", model);
  return model;
}

}  // namespace

ModelSpec with_latent_attention(const Fields& config, Rotary::Kind rotary) {
  const Count rope_dim = config.required_count("qk_rope_head_dim", {2, kHeads.most});
  AttentionSpec attention = read_attention(config);
  attention.kv_heads = attention.heads;
  attention.head_dim = config.required_count("qk_nope_head_dim", kHeads) + rope_dim;
  attention.latent = {.query_rank = config.count("q_lora_rank", 0, kWidth),
                      .kv_rank = config.required_count("kv_lora_rank", kWidth),
                      .value_dim = config.required_count("v_head_dim", kHeads)};
  ModelSpec model = read_decoder(config, {.mixer = attention, .feed_forward = read_mlp(config)});
  model.rotary = {.kind = rotary, .dim = rope_dim};
  return model;
}

ExpertsSpec read_deepseek_experts(const Fields& config, ExpertsSpec::Router router) {
  ExpertsSpec experts = read_experts(config, "n_routed_experts", "moe_intermediate_size");
  experts.router = router;
  experts.comes_before_router = true;
  experts.has_balancing_loss = false;
  return experts;
}

void add_deepseek_experts(const Fields& config, ExpertsSpec::Router router, const char* experts_class,
                          ModelSpec& model) {
  add_experts(config, read_deepseek_experts(config, router), model);
  model.names.experts_class = experts_class;
}

std::vector<Family> deepseek_families() {
  return {{.type = "deepseek_v2",
           .first_release = {4, 54},
           .read = deepseek_v2,
           .defaults = R"({"q_lora_rank": 1536, "n_shared_experts": 2})",
           .versions = kVersions},
          {.type = "deepseek_v3",
           .first_release = {4, 51},
           .read = deepseek_v3,
           .defaults = R"({"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3})",
           .versions = kVersions,
           .ecosystem = {.has_megatron_model = true}}};
}

}  // namespace memplan
