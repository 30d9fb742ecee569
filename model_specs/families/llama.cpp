// transformers/models/llama/modeling_llama.py. Yi and many others are of this family too.

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"

namespace memplan {
namespace {

constexpr VersionLimits kVersions{.computes_rotary_tables_since = {4, 41},
                                  .shares_rotary_tables_since = {4, 43},
                                  .keeps_16_bit_logits_since = {4, 46},
                                  .calls_attention_functions_since = {4, 48},
                                  .layers_checkpoint_themselves_since = {4, 52}};

ModelSpec llama(const Fields& config) {
  return read_decoder(config,
                      {.mixer = read_attention(config), .feed_forward = read_mlp(config, config.flag("mlp_bias"))});
}

}  // namespace

std::vector<Family> llama_families() {
  return {{.type = "llama",
           .read = llama,
           .versions = kVersions,
           .ecosystem = {.liger = kWholeLiger,
                         .has_megatron_model = true,
                         .has_unsloth_model = true,
                         .peft_targets = "q_proj,v_proj"},
           .flash_takes_padded_cache = true}};
}

}  // namespace memplan
