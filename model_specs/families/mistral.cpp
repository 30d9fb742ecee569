#include "model_specs/families/mistral.hpp"

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

// transformers/models/mistral/modeling_mistral.py and mixtral/modeling_mixtral.py.

namespace memplan {
namespace {

constexpr VersionLimits kMistralVersions{.computes_rotary_tables_since = {4, 42},
                                         .shares_rotary_tables_since = {4, 48},
                                         .keeps_16_bit_logits_since = {4, 48},
                                         .calls_attention_functions_since = {4, 48},
                                         .flash_takes_grouped_heads_since = {4, 48},
                                         .layers_checkpoint_themselves_since = {4, 53}};

constexpr VersionLimits kMixtralVersions{.computes_rotary_tables_since = {4, 48},
                                         .shares_rotary_tables_since = {4, 48},
                                         .keeps_16_bit_logits_since = {4, 46},
                                         .calls_attention_functions_since = {4, 48},
                                         .flash_takes_grouped_heads_since = {4, 48},
                                         .layers_checkpoint_themselves_since = {4, 53}};

ModelSpec mistral(const Fields& config) { return read_mistral(config, Projections::separate, 0); }

ModelSpec mixtral(const Fields& config) {
  ModelSpec model = mistral(config);
  add_experts(config, read_experts(config, "num_local_experts", "intermediate_size"), model);
  model.names = {.gate = "w1", .up = "w3", .down = "w2", .experts_class = "MixtralSparseMoeBlock"};
  return model;
}

}  // namespace

ModelSpec read_mistral(const Fields& config, Projections projections, double residual_dropout) {
  AttentionSpec attention = read_attention(config);
  attention.window = read_window(config);
  attention.projections = projections;
  attention.has_qkv_bias = attention.has_output_bias = false;
  ModelSpec model = read_decoder(
      config, {.mixer = attention, .feed_forward = read_mlp(config), .residual_dropout = residual_dropout});
  model.masks = {.window = attention.window, .builds_full = attention.window == 0};
  return model;
}

std::vector<Family> mistral_families() {
  return {{.type = "mistral",
           .first_release = {4, 34},
           .read = mistral,
           .defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096})",
           .versions = kMistralVersions,
           .ecosystem = {.liger = kWholeLiger,
                         .takes_liger_cross_entropy = false,
                         .ascend_kernels = {.norms = true},
                         .has_megatron_model = true,
                         .has_unsloth_model = true,
                         .peft_targets = "q_proj,v_proj"}},
          {.type = "mixtral",
           .first_release = {4, 36},
           .read = mixtral,
           .defaults = R"({"num_key_value_heads": 8})",
           .versions = kMixtralVersions,
           .ecosystem = {.liger = kWholeLiger, .has_megatron_model = true, .peft_targets = "q_proj,v_proj"}}};
}

}  // namespace memplan
