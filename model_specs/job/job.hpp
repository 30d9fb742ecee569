#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model_specs/families/dtype.hpp"
#include "model_specs/families/model.hpp"
#include "model_specs/job/activation_offload.hpp"
#include "model_specs/job/deepspeed.hpp"
#include "model_specs/job/fsdp.hpp"
#include "model_specs/job/megatron.hpp"
#include "model_specs/job/objective.hpp"
#include "model_specs/job/parallelism.hpp"
#include "model_specs/job/recipe.hpp"
#include "model_specs/job/sequence_parallel.hpp"

namespace memplan {

inline constexpr Count kLongestSample = 1 << 21;
inline constexpr Count kLargestBatch = 1 << 12;
inline constexpr Count kLargestRank = 1 << 14;

enum class Tuning { full, freeze, lora, none };

enum class Checkpointing { reentrant, non_reentrant, offloaded };
enum class Reference { none, adapters_off, copy };
enum class OptimizerKind {
  adamw,
  fused_adamw,
  adamw_8bit,
  paged_adamw_8bit,
  paged_adamw,
  adafactor,
  sgd,
  torchao_adamw_8bit,
  torchao_adamw_4bit,
  muon
};

constexpr bool is_torch_adamw(OptimizerKind kind) {
  return kind == OptimizerKind::adamw || kind == OptimizerKind::fused_adamw;
}

constexpr bool is_bitsandbytes(OptimizerKind kind) {
  return kind == OptimizerKind::adamw_8bit || kind == OptimizerKind::paged_adamw_8bit ||
         kind == OptimizerKind::paged_adamw;
}

constexpr bool is_torchao(OptimizerKind kind) {
  return kind == OptimizerKind::torchao_adamw_8bit || kind == OptimizerKind::torchao_adamw_4bit;
}

// GaLore and APOLLO keep Adam's moments for a low-rank projection of each linear layer's gradient.
struct Projection {
  Count rank = 0;
  std::vector<std::string> targets;  // parts of module names; none for every linear layer but the head
  bool comes_from_svd = true;        // Otherwise it is drawn at random.
  bool scales_gradient = false;      // APOLLO does, where GaLore projects the update back.
  bool steps_in_backward = false;    // Each weight is updated as its gradient arrives, which is then freed.
};

// The blocks that run as one autograd function over their adapted layers.
struct LoraKernels {
  bool mlp = false;
  bool qkv = false;
  bool output = false;  // of attention
  bool embedding = false;
  bool add_in_place = false;  // Older ones make each adapter's result apart, and overwrite their input in backward.
};

// Among other targets, it stands for every linear layer but the head.
inline constexpr const char* kAllLinear = "all-linear";

struct Lora {
  enum class Start { at_random, from_svd, from_fast_svd };  // The last two are PiSSA.

  Count rank = 0;
  double dropout = 0;
  std::vector<std::string> targets;        // ends of module names; none for every linear layer but the head
  std::vector<std::string> whole_modules;  // that train as copies
  bool has_own_rates = false;              // LoRA+ gives A and B a parameter group each
  bool is_dora = false;
  std::string pattern;  // of whole module names, in place of `targets`
  LoraKernels kernels;
  bool passes_all_linear = false;       // Without `targets`, PEFT gets its own shorthand, and not a list of the layers.
  std::vector<std::string> parameters;  // ends of the names of bare weights that are adapted too
  bool trains_tower_whole = false;      // It and its projector then get no adapters.
  Start start = Start::at_random;
};

struct Freeze {
  Count layers = 0;  // the last so many; the first, if negative
  std::vector<std::string> modules;
  std::vector<std::string> extra_modules;
};

// Freezes, or lets train, each parameter in whose name a regular expression is found.
struct NamedChoice {
  std::string pattern;
  bool trains = false;
  bool sees_wrappers = false;  // Each layer is by then inside PyTorch's CheckpointWrapper, which adds to the names.
};

// Of a vision-language model.
struct FrozenParts {
  bool tower = true;
  bool projector = true;
  bool language_model = false;
  bool projector_has_deepstack = false;  // Otherwise the mergers for the decoder's layers count as the tower's.
};

// The settings that memory depends on, in words that no trainer owns.
struct Job {
  Objective objective;
  Recipe recipe;
  Parallelism parallelism;
  SequenceParallel sequence;
  Tuning tuning = Tuning::lora;
  Lora lora;
  std::optional<Lora> merged_adapter;  // as the model loads
  Freeze freeze;
  FrozenParts frozen;
  std::vector<NamedChoice> choices;  // in full tuning; the last that applies to a parameter holds
  Reference reference = Reference::none;

  std::optional<DType> half_precision;  // of mixed precision
  Attention attention = Attention::sdpa;
  bool checkpoints = true;
  Checkpointing checkpointing = Checkpointing::reentrant;
  std::optional<ActivationOffload> activation_offload;
  bool uses_liger = false;
  bool uses_linear_attention_kernels = false;
  bool adds_embedding_noise = false;
  bool adds_balancing_loss = false;  // whatever config.json says
  bool upcasts_logits = false;
  bool upcasts_norms = false;

  Count cutoff = 0;
  bool packs = false;
  bool separates_packed = false;  // Samples in one row do not attend to each other.
  bool is_padding_free = false;   // The samples of a micro-batch are joined into one row.
  Count batch = 0;
  Count accumulation = 0;
  std::optional<Count> eval_batch;  // if it evaluates

  Count generated_tokens = 0;       // If set, evaluation generates so many after each sample, and takes no loss.
  Count kept_eval_batches = 0;      // whose logits pile up on the device, for the metrics
  bool resizes_embeddings = false;  // once they are loaded
  std::optional<Projection> projection;
  OptimizerKind optimizer = OptimizerKind::fused_adamw;
  bool decays_weights = false;
  Count empty_cache_steps = 0;  // The cache is emptied in one step of so many, or never.
  bool saves_optimizer = true;
  bool resumes = false;
  bool reloads_best = false;

  template <typename Kind>
  bool is() const {
    return std::holds_alternative<Kind>(objective);
  }
  bool only_merges() const { return is<Chat>() && std::get<Chat>(objective).task == Chat::Task::merging; }
  bool takes_pairs() const { return memplan::takes_pairs(objective); }

  // Each is null under another back end.
  const DataParallel* data_parallel() const { return std::get_if<DataParallel>(&parallelism); }
  const DeepSpeed* deepspeed() const { return std::get_if<DeepSpeed>(&parallelism); }
  const Fsdp* fsdp() const { return std::get_if<Fsdp>(&parallelism); }
  const Megatron* megatron() const { return std::get_if<Megatron>(&parallelism); }

  int zero_stage() const { return deepspeed() ? deepspeed()->stage : 0; }
  Count ranks_per_model() const;  // among which one copy of the weights is cut
  Count ranks_per_batch() const { return ranks_per_model() * sequence.ranks(); }
};

}  // namespace memplan
