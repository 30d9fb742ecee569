#include <algorithm>

#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// InternLM 2 and 3: modeling_internlm2.py and modeling_internlm3.py in the checkpoint's folder.

// Remote code does not change with transformers. These limits are those of the helpers that it shares with other
// models.
constexpr VersionLimits kVersions{.layers_checkpoint_themselves_since = kNever};

ModelSpec internlm2(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.projections = Projections::sliced;
  attention.has_qkv_bias = attention.has_output_bias = config.flag("bias", true);
  ModelSpec model = read_decoder(config, {.mixer = attention, .feed_forward = read_mlp(config)});
  model.uses_remote_code = true;
  // InternLM2Config has a key of its own for the kernel, which is eager unless it is set.
  model.attention_kernels = {Attention::eager, Attention::sdpa, Attention::flash};
  model.head.loss = LossKind::widened;
  model.names = {.embedding = "tok_embeddings",
                 .first_norm = "attention_norm",
                 .attention = "attention",
                 .qkv = "wqkv",
                 .output = "wo",
                 .second_norm = "ffn_norm",
                 .mlp = "feed_forward",
                 .gate = "w1",
                 .up = "w3",
                 .down = "w2",
                 .head = "output"};
  return model;
}

ModelSpec internlm3(const Fields& config) {
  AttentionSpec attention = read_attention(config);
  attention.has_qkv_bias = config.flag("qkv_bias");
  attention.has_output_bias = config.flag("bias");
  ModelSpec model = read_decoder(config, {.mixer = attention, .feed_forward = read_mlp(config, config.flag("bias"))});
  model.uses_remote_code = true;
  return model;
}

}  // namespace

std::vector<Family> internlm_families() {
  return {{.type = "internlm2", .read = internlm2, .versions = kVersions},
          {.type = "internlm3", .first_release = {4, 47, 1}, .read = internlm3, .versions = kVersions}};
}

}  // namespace memplan
