#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "model_specs/families/blocks.hpp"
#include "model_specs/families/dtype.hpp"
#include "model_specs/families/family.hpp"
#include "model_specs/families/quantization.hpp"
#include "model_specs/families/towers.hpp"
#include "model_specs/versions/version.hpp"

namespace memplan {

enum class Attention { eager, sdpa, flash };

// What config.json says about the code that runs the model. Which of it counts depends on the trainer and the versions.
struct DeclaredCode {
  bool has_remote_code = false;    // `auto_map`
  std::string attention;           // `_attn_implementation`
  std::string attention_argument;  // `attn_implementation`
  bool skips_choice = false;       // `_attn_implementation_autoset`
};

// A model as transformers, or its remote code, builds it from config.json.
struct ModelSpec {
  std::string name;
  std::string source;  // the config.json that was read, or `catalog`
  const Family* family = nullptr;
  Version first_release{};    // of transformers that has the family, and its decoder's
  DType dtype = DType::bf16;  // that the weights are loaded as
  Quantization quantization;
  ModuleNames names;
  bool uses_remote_code = false;
  DeclaredCode declared;
  bool is_known_by_name = false;  // A folder that is not here is taken for the catalog model of its name.
  std::vector<Attention> attention_kernels = {Attention::sdpa, Attention::eager,
                                              Attention::flash};  // the fallback first

  Count vocabulary = 0;
  Count hidden_size = 0;
  Count context_length = 0;

  std::optional<VisionSpec> vision;
  std::optional<AudioSpec> audio;
  std::vector<IdleWeights> idle_weights;
  LayerEmbeddingSpec layer_embeddings;
  EmbeddingScaling scaling = EmbeddingScaling::none;
  Rotary rotary;
  MaskSpec masks;
  std::vector<LayerSpec> layers;
  NormKind final_norm = NormKind::rms;
  HeadSpec head;

  // What the job replaces in it, and the part that one rank has.
  LigerParts liger;
  FusedKernels fused;
  ModelShare share;
  std::set<Count> expert_breaks;  // The job may tune each of these experts otherwise than the one before it.

  Count depth() const { return std::ssize(layers); }
  Count idle_parameters() const;
  bool offers(Attention kernel) const;

  // The first block of each kind; null if no layer has one.
  const AttentionSpec* attention() const;
  const DeltaRuleSpec* delta_rule() const;
  const MambaSpec* mamba() const;
  const MlpSpec* mlp() const;
  const ExpertsSpec* experts() const;
  // Whether all of a layer's experts are in one tensor. `by_default` is what the release of transformers does.
  bool stacks_experts(bool by_default) const;
  bool has_sparse_attention() const { return has_latent_attention() && attention()->latent.value().indexer; }
  bool has_latent_attention() const { return attention() != nullptr && attention()->latent; }
};

}  // namespace memplan
