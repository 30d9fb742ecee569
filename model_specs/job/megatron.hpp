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

  Count model_ranks() const { return tensor * pipeline * context; }
  // In the model's order: chunk c of stage s is at c × pipeline + s. Empty if the layers cannot be dealt out.
  std::vector<Count> layers_by_chunk(Count layers) const;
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
  double experts_load = 1;                 // of the busiest rank, against an even share of the tokens
  std::optional<Count> recomputed_layers;  // of each chunk, if not all
};

struct Misfit {
  std::optional<Setting> setting;  // that is to blame; none for the number of devices
  Count value = 0;
  std::string cause;
};

// Why the layout does not suit the model or the ranks; empty if it does.
std::optional<Misfit> misfit_of(const ParallelLayout& layout, const ModelSpec& model, Count ranks, Count accumulation);

// Each that divides, with tensor parallelism kept within `widest` ranks.
std::vector<ParallelLayout> dividing_layouts(const ModelSpec& model, Count ranks, Count widest);

}  // namespace memplan
