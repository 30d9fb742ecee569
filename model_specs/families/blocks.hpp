#pragma once

#include <optional>
#include <tuple>
#include <variant>
#include <vector>

#include "support/units.hpp"

// The parts in which model families differ.
namespace memplan {

// All but `layer` are RMS norms, and differ in which steps run in fp32.
enum class NormKind { rms, fp32_throughout, fp32_weighting, fp32_variance, layer };

enum class Activation { one_kernel, quick_gelu };  // SiLU and GELU make the same tensors

enum class Projections { separate, sliced, split };  // how the query, key and value are cut from a joint projection

enum class EmbeddingScaling { none, in_decoder, in_embedding };
enum class LossKind { standard, unwidened, z_loss, widened_for_a_moment, masked, chunked };

struct Rotary {
  enum class Kind { halves, partial, in_fp32, complex, reordered, alibi };
  Kind kind = Kind::halves;
  Count dim = 0;
  Count axes = 1;              // 3 where positions have a time, a height and a width
  bool copies_tables = false;  // in each layer
  bool differs_by_layer_kind = false;
};

struct ExpertsSpec {
  enum class Router { softmax, fp32_linear, fp32_sigmoid, biased };
  Count count = 0;
  Count per_token = 0;
  Count width = 0;
  Count shared_width = 0;

  Router router = Router::softmax;
  bool gates_shared = false;
  bool comes_before_router = false;  // among the block's parameters
  bool has_balancing_loss = false;   // config.json turns it on
  bool is_always_stacked = false;    // even in transformers 4
  bool casts_output = false;         // back to its input's dtype
  bool casts_scores = false;         // to the dtype of the router's logits

  bool operator==(const ExpertsSpec&) const = default;
};

struct LatentSpec {
  Count query_rank = 0;  // 0 for a plain projection
  Count kv_rank = 0;
  Count value_dim = 0;

  bool operator==(const LatentSpec&) const = default;
};

struct AttentionSpec {
  Count heads = 0;
  Count kv_heads = 0;
  Count head_dim = 0;
  Count window = 0;  // if it slides
  Projections projections = Projections::separate;
  std::optional<LatentSpec> latent;  // The keys and values then come from one narrow projection.
  bool rotates = true;
  bool has_qkv_bias = false;
  bool has_output_bias = false;
  bool has_qk_norm = false;
  bool has_sinks = false;
  bool gates_output = false;
  bool caps_scores = false;
  bool has_own_cache = false;  // It keeps the keys and values themselves, where transformers' cache copies them.
  double dropout = 0;

  bool operator==(const AttentionSpec&) const = default;
};

struct MlpSpec {
  Count width = 0;
  bool has_bias = false;

  bool operator==(const MlpSpec&) const = default;
};

struct DeltaRuleSpec {
  Count key_heads = 0;
  Count value_heads = 0;
  Count key_dim = 0;
  Count value_dim = 0;
  Count kernel = 0;
  bool joins_projections = false;

  bool operator==(const DeltaRuleSpec&) const = default;
};

using MixerSpec = std::variant<AttentionSpec, DeltaRuleSpec>;
using FeedForwardSpec = std::variant<MlpSpec, ExpertsSpec>;

// A decoder layer: a token mixer and then a feed-forward block, each behind a norm and around a residual connection.
struct LayerSpec {
  NormKind norm = NormKind::rms;
  MixerSpec mixer;
  FeedForwardSpec feed_forward;
  double residual_dropout = 0;

  const AttentionSpec* attention() const { return std::get_if<AttentionSpec>(&mixer); }
  const ExpertsSpec* experts() const { return std::get_if<ExpertsSpec>(&feed_forward); }
  Count window() const { return attention() != nullptr ? attention()->window : 0; }

  // Within one model, layers that have the same kind of mixer have the same mixer.
  using MixerKind = std::tuple<std::size_t, bool, bool>;
  MixerKind mixer_kind() const { return {mixer.index(), window() > 0, attention() != nullptr && attention()->rotates}; }
};

// The attention masks, which the model makes once for all its layers.
struct MaskSpec {
  Count window = 0;             // of the sliding layers
  Count declared_window = 0;    // Some configs name one even where it is switched off.
  bool builds_full = true;      // Most models do, even if every layer slides.
  bool builds_sliding = false;  // With stacked experts it makes that one too, even if no layer slides.
  bool is_always_made = false;  // SDPA's causal shortcut is then never taken.
};

// What lies between the last hidden states and the model's own loss.
struct HeadSpec {
  bool ties_embeddings = false;
  bool normalizes_weight = false;
  bool caps_logits = false;
  Count labels = 0;  // If set, it classifies sequences, and has so many outputs in place of the vocabulary.
  LossKind loss = LossKind::standard;
  Count further_tokens = 0;  // that multi-token prediction trains for, under Megatron
};

struct VisionSpec {
  struct Names {
    const char* tower = "visual";
    const char* patch_embedding = "patch_embed";
    const char* convolution = "proj";
    const char* positions = "pos_embed";
    const char* blocks = "blocks";
    const char* first_norm = "norm1";
    const char* second_norm = "norm2";
    const char* attention = "attn";
    const char* mlp_layers = "fc";  // followed by 1 and 2
    const char* merger_norm = "ln_q";
    const char* merger_layers = "";
  };

  Names names;
  NormKind norm = NormKind::layer;
  Activation activation = Activation::one_kernel;
  bool has_gated_mlp = false;
  bool has_patch_bias = false;
  bool has_input_hook = true;        // `enable_input_require_grads` finds its patch embedding.
  bool returns_last_hidden = false;  // The model then holds the tower's outputs to the end of its forward pass.
  Count depth = 0;
  Count width = 0;
  Count inner_width = 0;
  Count heads = 0;
  Count channels = 0;
  Count patch = 0;       // side, in pixels
  Count frames = 1;      // in a patch
  Count merge = 0;       // side of a token, in patches
  Count positions = 0;   // learned embeddings
  Count window = 0;      // side, in patches
  Count fixed_side = 0;  // in patches, if every image is resized to it
  std::vector<Count> full_attention_blocks;
  std::vector<Count> deepstack_blocks;

  // Such a tower takes each picture as a row of its own. Others lay the patches of all pictures end to end.
  bool has_fixed_size() const { return fixed_side > 0; }
};

// What Liger replaces in a family.
struct LigerParts {
  bool loss = false;  // with the head
  bool norms = false;
  bool layer_norms = false;
  bool rotary = false;
  bool tower_rotary = false;
  bool mlp = false;
  bool norm_keeps_gradient = false;  // and does not overwrite it
  bool cross_entropy = false;        // in place of `loss`, where the logits are needed
  // Liger either replaces classes before the model is built, or patches the modules of a built one
  // (liger_kernel/transformers/monkey_patch.py, apply_liger_kernel_to_*, with `model`). The second leaves the norms of
  // queries and keys alone in most families.
  bool patches_built_model = false;
  bool patches_built_qk_norms = false;
};

// What Transformer Engine under Megatron, or torch_npu on Ascend, replaces in the decoder.
struct FusedKernels {
  enum class Loss { transformers, widened, compiled, in_place };  // by what it keeps beside the logits

  bool norms = false;
  bool rotary = false;
  bool swiglu = false;
  bool experts = false;
  bool is_megatrons = false;
  bool recomputes_attention = false;
  bool context_swaps_heads = false;  // Ulysses; else keys and values go round a ring
  bool runs_experts_in_turn = false;
  bool gathers_all_tokens = false;  // to every expert's rank; else each gets its own
  Loss loss = Loss::transformers;
};

// The part of a model that one rank has. Its widths are already in the ModelSpec.
struct ModelShare {
  Count tensor = 1;
  Count sequence = 1;  // `tensor`, or 1 if each of those ranks has the whole sequence between the linear layers
  Count context = 1;
  Count experts = 1;
  Count expert_tensor = 1;
  bool has_embedding = true;
  bool has_head = true;
  double experts_load = 1;  // the tokens that this rank's experts get, against an even share
};

// As users write them to say what trains.
struct ModuleNames {
  const char* decoder = "model";
  const char* embedding = "embed_tokens";
  const char* layers = "layers";
  const char* first_norm = "input_layernorm";
  const char* attention = "self_attn";
  const char* qkv = "qkv_proj";
  const char* output = "o_proj";
  const char* second_norm = "post_attention_layernorm";
  const char* attention_output_norm = nullptr;
  const char* mlp_output_norm = nullptr;
  const char* gate_up = nullptr;  // where they are one projection
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  const char* norm = "norm";
  const char* head = "lm_head";
  const char* layer_class = "DecoderLayer";  // or its end
  const char* experts_class = "";
};

}  // namespace memplan
