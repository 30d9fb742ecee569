#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

// transformers/models/smollm3/modeling_smollm3.py: Llama, with some layers that have no rotary positions. It came after
// all changes of VersionLimits.
namespace memplan {
namespace {

ModelSpec smollm3(const Fields& config) {
  if (config.flag("use_sliding_window")) config.fail("use_sliding_window", "not modelled in this family");
  ModelSpec model = read_decoder(
      config, {.mixer = read_attention(config), .feed_forward = read_mlp(config, config.flag("mlp_bias"))});

  const std::vector<bool> rotates = read_rotating_layers(config, model.depth());
  for (Count i = 0; i < model.depth(); ++i) std::get<AttentionSpec>(model.layers[i].mixer).rotates = rotates[i];
  return model;
}

}  // namespace

std::vector<Family> smollm3_families() {
  return {{.type = "smollm3",
           .first_release = {4, 53},
           .read = smollm3,
           .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": true})"}};
}

}  // namespace memplan
