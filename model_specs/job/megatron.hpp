#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model_specs/families/blocks.hpp"
#include "model_specs/families/model.hpp"
#include "model_specs/job/setting.hpp"
#include "support/units.hpp"

namespace memplan {

// How Megatron spreads a model over the ranks. What is left of them is data parallelism.
struct ParallelLayout {
  Count tensor = 1;
  Count pipeline = 1;
  Count chunks = 1;  // of layers on each stage, which take turns
  Count context = 1;
  Count experts = 1;
  Count expert_tensor = 1;
  bool splits_sequence = false;  // among the tensor-parallel ranks, outside the linear layers

  // The first and the last chunk may have fewer layers, to make room for the embeddings and the loss.
  bool embedding_counts_as_layer = false;
  bool loss_counts_as_layer = false;
  std::optional<Count> first_stage_layers;
  std::optional<Count> last_stage_layers;
  std::vector<Count> listed_layers;  // of each chunk, in place of those four

  bool cuts_linear_attention = true;  // Else each tensor-parallel rank runs all of it, on the whole sequence.
  bool shares_kv_heads = false;       // Several tensor-parallel ranks may have the same key-value head.

  Count model_ranks() const { return tensor * pipeline * context; }
  // In the model's order: chunk c of stage s is at c × pipeline + s. Empty if the layers cannot be dealt out.
  std::vector<Count> layers_by_chunk(Count layers) const;
};

// Beside `Job::checkpoints`, which recomputes whole layers.
struct Recomputation {
  std::optional<Count> layers;  // of each chunk, if not all
  Count layers_together = 1;    // in one checkpoint
  bool of_mlp = false;          // These two apply to the layers that are not recomputed whole.
  bool of_experts = false;
  bool of_tower = false;
};

struct AdamState {
  bool is_precision_aware =
      false;  // Adam then keeps the master weights itself, and takes 16-bit gradients as they are.
  std::optional<double> offloaded;  // the fraction that the host keeps and steps
  DType master = DType::fp32;
  DType first_moment = DType::fp32;
  DType second_moment = DType::fp32;

  // A precision-aware Adam stores only the 16 bits of an fp32 master weight that the bf16 weight lacks.
  DType master_beside(DType weights) const { return weights == DType::bf16 ? weights : master; }
  double device_bytes(DType weights) const;  // for each value that a rank steps
};

// Megatron-Core, on Transformer Engine's layers.
struct Megatron {
  ParallelLayout layout;
  FusedKernels kernels;
  bool shards_optimizer = false;
  bool overlaps_gradients = false;
  bool overlaps_weights = false;
  bool fuses_accumulation = false;
  bool has_fp32_gradients = true;
  double experts_load = 1;  // of the busiest rank, against an even share of the tokens
  Recomputation recomputation;
  AdamState adam;
  bool adapts_routers = false;
  bool trains_whole_tower = false;  // and the projector, beside LoRA on the language model

  // What the trainer around it does.
  bool cuts_experts_by_default = true;  // as tensor parallelism cuts the other layers
  bool offers_offload = false;
  bool makes_square_mask = false;
  bool empties_cache_after_setup = false;
  bool gathers_state_to_save = true;  // Else each rank saves its own shard.
  bool exports_weights = false;       // A save puts each weight together again, as transformers has it.
};

struct Misfit {
  std::optional<Setting> setting;  // that is to blame; none for the number of devices
  Count value = 0;
  std::string cause;
};

// Why the layout does not suit the model or the ranks; empty if it does.
std::optional<Misfit> misfit_of(const ParallelLayout& layout, const ModelSpec& model, Count ranks, Count accumulation);

// Each that divides, with tensor parallelism kept within `widest` ranks.
std::vector<ParallelLayout> dividing_layouts(const ModelSpec& model, Count ranks, Count widest,
                                             bool cuts_experts = true);

}  // namespace memplan
