// transformers/models/gpt_oss/modeling_gpt_oss.py. It came after all changes of VersionLimits.

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

namespace memplan {
namespace {

ModelSpec gpt_oss(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.has_sinks = true;
  ExpertsSpec experts = read_experts(config, "num_local_experts", "intermediate_size");
  experts.router = ExpertsSpec::Router::biased;
  experts.is_always_stacked = true;

  ModelSpec model = read_decoder(config, {NormKind::fp32_weighting, attention, experts});
  slide_layers(model, read_layer_types(config, "sliding_attention", 2, model.depth()),
               config.required_count("sliding_window", kPositions));
  model.attention_kernels = {Attention::eager};  // Neither SDPA nor FlashAttention-2 has sinks.
  model.names.experts_class = "GptOssMLP";
  return model;
}

}  // namespace

std::vector<Family> gpt_oss_families() {
  return {{.type = "gpt_oss",
           .first_release = {4, 55},
           .read = gpt_oss,
           .defaults = R"({"head_dim": 64, "attention_bias": true, "sliding_window": 128})",
           .versions = {.views_stacked_experts_since = {4, 56}},
           .ecosystem = {.liger = {.loss = true, .norms = true, .rotary = true}}}};
}

}  // namespace memplan
