#include <algorithm>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/granite/modeling_granite.py: Llama, with a factor on the embeddings, each update and the logits.

ModelSpec granite(const Fields& config) {
  ModelSpec model = read_decoder(config, {.mixer = read_attention(config),
                                          .feed_forward = read_mlp(config, config.flag("mlp_bias")),
                                          .scales_updates = true});
  model.scaling = EmbeddingScaling::after_embedding;
  model.head.scales_logits = true;
  return model;
}

}  // namespace

std::vector<Family> granite_families() {
  return {{.type = "granite",
           .first_release = {4, 45},
           .read = granite,
           .versions = {.keeps_16_bit_logits_since = {4, 46},
                        .calls_attention_functions_since = {4, 48},
                        .layers_checkpoint_themselves_since = {4, 53}}}};
}

}  // namespace memplan
