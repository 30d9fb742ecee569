#pragma once

#include <string>
#include <vector>

#include "model_specs/families/blocks.hpp"
#include "model_specs/families/model.hpp"
#include "support/fields.hpp"

// Reads the parts of a config.json that several families share, under the names that Llama has for them.

namespace memplan {

inline constexpr Range kLayers{1, 1024};
inline constexpr Range kHeads{1, 1024};
inline constexpr Range kWidth{1, 1 << 18};
inline constexpr Range kVocabulary{1, 1 << 21};
inline constexpr Range kPositions{1, 1 << 24};
inline constexpr Range kPatch{1, 256};

Count read_rope_dim(const Fields& config, Count head_dim);
AttentionSpec read_attention(const Fields& config);
MlpSpec read_mlp(const Fields& config, bool has_bias = false);
// The family names the two keys, and sets the router.
ExpertsSpec read_experts(const Fields& config, const char* count_key, const char* width_key);
Count read_window(const Fields& config);  // 0 if there is none

// Embeddings, `num_hidden_layers` copies of a layer that attends, a last norm and a head.
ModelSpec read_decoder(const Fields& config, const LayerSpec& layer);

// Which layers are of the kind `other`, and not `full_attention`. `layer_types` says so, if the config has it.
// Otherwise all are but every `period`th.
std::vector<bool> read_layer_types(const Fields& config, const std::string& other, Count period, Count layers);

void slide_layers(ModelSpec& model, const std::vector<bool>& slides, Count window);
// Gives all layers past `first_k_dense_replace` these experts in place of their MLP.
void add_experts(const Fields& config, const ExpertsSpec& experts, ModelSpec& model);

// The same where `mlp_layer_types` says which layers have them. Without it, all but the first `dense` do.
void add_listed_experts(const Fields& config, const ExpertsSpec& experts, Count dense, ModelSpec& model);

// Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
std::vector<bool> read_rotating_layers(const Fields& config, Count layers);

std::vector<Count> read_block_indices(const Fields& config, const char* key, const char* fallback);

}  // namespace memplan
