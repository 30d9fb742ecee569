#include <algorithm>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/minimax_m2/modeling_minimax_m2.py.

ModelSpec minimax_m2(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.qk_norm = QkNorm::of_all_heads;
  ExpertsSpec experts = read_experts(config, "num_local_experts", "intermediate_size");
  experts.router = ExpertsSpec::Router::sigmoid;
  ModelSpec model = read_decoder(config, {.mixer = attention, .feed_forward = experts});
  model.rotary.kind = Rotary::Kind::partial;
  model.names = {.gate = "w1", .up = "w3", .down = "w2", .experts_class = "MiniMaxM2SparseMoeBlock"};
  return model;
}

}  // namespace

std::vector<Family> minimax_families() {
  return {{.type = "minimax_m2",
           .first_release = {5},
           .read = minimax_m2,
           .defaults = R"({"num_key_value_heads": 8, "head_dim": 128})"}};
}

}  // namespace memplan
