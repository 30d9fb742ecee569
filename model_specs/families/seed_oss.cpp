#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

// transformers/models/seed_oss/modeling_seed_oss.py: Llama, with Qwen2's biases and dropout on each block's output.
namespace memplan {
namespace {

ModelSpec seed_oss(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.has_output_bias = config.flag("attention_out_bias");
  return read_decoder(config, {.mixer = attention,
                               .feed_forward = read_mlp(config, config.flag("mlp_bias")),
                               .residual_dropout = config.number("residual_dropout", 0.1, 0, 1)});
}

}  // namespace

std::vector<Family> seed_oss_families() {
  return {
      {.type = "seed_oss",
       .first_release = {4, 56},
       .read = seed_oss,
       .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "attention_bias": true, "attention_dropout": 0.1})"}};
}

}  // namespace memplan
