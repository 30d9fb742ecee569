#pragma once

#include <optional>
#include <tuple>
#include <variant>
#include <vector>

#include "support/units.hpp"

// The parts in which model families differ.
namespace memplan {

// All but `layer` are RMS norms, and differ in which steps run in fp32.
enum class NormKind { rms, fp32_throughout, fp32_weighting, fp32_variance, unweighted, layer };

enum class Activation { one_kernel, quick_gelu };  // SiLU and GELU make the same tensors

enum class Projections { separate, sliced, split };  // how the query, key and value are cut from a joint projection

enum class EmbeddingScaling { none, in_decoder, in_embedding, after_embedding };
enum class LossKind { standard, unwidened, z_loss, widened, widened_for_a_moment, masked, masked_unwidened, chunked };
constexpr bool is_masked(LossKind kind) { return kind == LossKind::masked || kind == LossKind::masked_unwidened; }

enum class QkNorm { none, of_each_head, of_all_heads, after_rotation };  // The last has no weights.
enum class QueryScaling { none, in_own_dtype, in_fp32 };                 // by the token's position
// Of eager attention. The last first subtracts each row's largest score.
enum class SoftmaxKind { in_fp32, plain, shifted };

struct Rotary {
  enum class Kind { halves, partial, in_fp32, fp32_tables, complex, reordered, alibi };
  Kind kind = Kind::halves;
  Count dim = 0;
  Count axes = 1;              // 3 where positions have a time, a height and a width
  bool copies_tables = false;  // in each layer
  bool differs_by_layer_kind = false;
  bool is_cached_by_each_layer = false;  // for the whole context, on any transformers
  Count dim_of_full_layers = 0;          // where it is not `dim`
};

struct ExpertsSpec {
  // `scaled` is Gemma 4's, whose experts stand beside the MLP. `dense` is Llama 4's, which gives every expert all
  // tokens.
  enum class Router { softmax, sigmoid, fp32_linear, fp32_sigmoid, biased, scaled, dense };
  Count count = 0;
  Count per_token = 0;
  Count width = 0;
  Count shared_width = 0;

  Router router = Router::softmax;
  bool is_gated = true;  // Otherwise an expert is two layers around a squared ReLU.
  bool gates_shared = false;
  bool comes_before_router = false;  // among the block's parameters
  bool has_balancing_loss = false;   // config.json turns it on
  bool is_always_stacked = false;    // even in transformers 4
  bool casts_output = false;         // back to its input's dtype
  bool casts_scores = false;         // to the dtype of the router's logits

  bool operator==(const ExpertsSpec&) const = default;
};

// Sparse attention: it scores every pair of tokens, and each token attends only to the best.
struct IndexerSpec {
  Count heads = 0;
  Count head_dim = 0;
  Count kept = 0;

  bool operator==(const IndexerSpec&) const = default;
};

// Gemma 4's attention saves on keys and values in two ways.
struct KeySharing {
  bool keys_are_values = false;
  bool borrows = false;  // those of the last layer of its kind that has its own

  bool operator==(const KeySharing&) const = default;
};

struct LatentSpec {
  Count query_rank = 0;  // 0 for a plain projection
  Count kv_rank = 0;
  Count value_dim = 0;
  std::optional<IndexerSpec> indexer;

  bool operator==(const LatentSpec&) const = default;
};

struct AttentionSpec {
  Count heads = 0;
  Count kv_heads = 0;
  Count head_dim = 0;
  Count value_dim = 0;  // where it is not `head_dim`; such values are also scaled
  Count window = 0;     // if it slides
  Projections projections = Projections::separate;
  std::optional<LatentSpec> latent;  // The keys and values then come from one narrow projection.
  std::optional<KeySharing> sharing;
  QkNorm qk_norm = QkNorm::none;
  QueryScaling query_scaling = QueryScaling::none;
  SoftmaxKind softmax = SoftmaxKind::in_fp32;
  bool rotates = true;
  bool has_qkv_bias = false;
  bool has_output_bias = false;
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
  bool is_gated = true;  // Otherwise it is two layers around a squared ReLU.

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

// Mamba 2's state-space layer.
struct MambaSpec {
  Count heads = 0;
  Count head_dim = 0;
  Count groups = 0;
  Count state = 0;
  Count kernel = 0;
  Count chunk = 0;
  bool has_convolution_bias = true;

  bool operator==(const MambaSpec&) const = default;
};

// In place of the half that a layer lacks.
using Absent = std::monostate;

using MixerSpec = std::variant<AttentionSpec, DeltaRuleSpec, MambaSpec, Absent>;
using FeedForwardSpec = std::variant<MlpSpec, ExpertsSpec, Absent>;

// A decoder layer: a token mixer and then a feed-forward block, each behind a norm and around a residual connection.
struct LayerSpec {
  NormKind norm = NormKind::rms;
  MixerSpec mixer;
  FeedForwardSpec feed_forward;
  double residual_dropout = 0;
  bool scales_updates = false;  // before each is added to the residual
  bool scales_output = false;   // in place

  const AttentionSpec* attention() const { return std::get_if<AttentionSpec>(&mixer); }
  const ExpertsSpec* experts() const { return std::get_if<ExpertsSpec>(&feed_forward); }
  bool borrows_keys() const { return attention() != nullptr && attention()->sharing.value_or(KeySharing()).borrows; }
  Count window() const { return attention() != nullptr ? attention()->window : 0; }

  // Within one model, layers that have the same kind of mixer have the same mixer.
  using MixerKind = std::tuple<std::size_t, bool, bool, bool>;
  MixerKind mixer_kind() const {
    return {mixer.index(), window() > 0, attention() != nullptr && attention()->rotates, borrows_keys()};
  }
};

// The attention masks, which the model makes once for all its layers.
struct MaskSpec {
  Count window = 0;             // of the sliding layers
  Count declared_window = 0;    // Some configs name one even where it is switched off.
  bool builds_full = true;      // Most models do, even if every layer slides.
  bool builds_sliding = false;  // With stacked experts it makes that one too, even if no layer slides.
  bool is_always_made = false;  // SDPA's causal shortcut is then never taken.
};

// Gemma 4's small models look each token up in a second table, which has a part for every layer.
struct LayerEmbeddingSpec {
  Count vocabulary = 0;
  Count width = 0;  // of one layer's part; 0 if there is no such table
};

// What lies between the last hidden states and the model's own loss.
struct HeadSpec {
  bool ties_embeddings = false;
  bool normalizes_weight = false;
  bool caps_logits = false;
  bool scales_logits = false;
  bool widens_logits = false;
  Count labels = 0;  // If set, it classifies sequences, and has so many outputs in place of the vocabulary.
  LossKind loss = LossKind::standard;
  Count further_tokens = 0;  // that multi-token prediction trains for, under Megatron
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
  const char* composite = "model";  // around the decoder and the towers, if there are any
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
  const char* mlp = "mlp";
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
