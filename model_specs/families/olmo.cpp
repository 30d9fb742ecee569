#include <algorithm>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/olmo2 and olmo3. Their norms come after each block, and not before it.

ModelSpec olmo2(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.qk_norm = QkNorm::of_all_heads;
  ModelSpec model = read_decoder(config, {NormKind::fp32_weighting, attention, read_mlp(config)});
  model.rotary.kind = Rotary::Kind::fp32_tables;
  model.names = {.first_norm = nullptr,
                 .second_norm = nullptr,
                 .attention_output_norm = "post_attention_layernorm",
                 .mlp_output_norm = "post_feedforward_layernorm"};
  return model;
}

ModelSpec olmo3(const Fields& config) {
  ModelSpec model = olmo2(config);
  slide_layers(model, read_layer_types(config, "sliding_attention", 4, model.depth()),
               config.count("sliding_window", 4096, kPositions));
  model.rotary.differs_by_layer_kind = true;
  return model;
}

}  // namespace

std::vector<Family> olmo_families() {
  return {{.type = "olmo2",
           .first_release = {4, 47},
           .read = olmo2,
           .versions = {.layers_checkpoint_themselves_since = {4, 53}}},
          {.type = "olmo3",
           .first_release = {4, 57},
           .read = olmo3,
           .versions = {.has_plain_rotary_tables = {{5}, {5, 13}}}}};
}

}  // namespace memplan
