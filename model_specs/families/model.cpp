#include "model_specs/families/model.hpp"

#include <algorithm>

namespace memplan {
namespace {

template <typename Block, typename Slot>
const Block* first(const std::vector<LayerSpec>& layers, Slot LayerSpec::*slot) {
  for (const LayerSpec& layer : layers) {
    if (const Block* block = std::get_if<Block>(&(layer.*slot))) return block;
  }
  return nullptr;
}

}  // namespace

Count ModelSpec::idle_parameters() const {
  Count total = 0;
  for (const IdleWeights& idle : idle_weights) total += idle.numel;
  return total;
}

bool ModelSpec::offers(Attention kernel) const { return std::ranges::count(attention_kernels, kernel) > 0; }

const AttentionSpec* ModelSpec::attention() const { return first<AttentionSpec>(layers, &LayerSpec::mixer); }
const DeltaRuleSpec* ModelSpec::delta_rule() const { return first<DeltaRuleSpec>(layers, &LayerSpec::mixer); }
const MambaSpec* ModelSpec::mamba() const { return first<MambaSpec>(layers, &LayerSpec::mixer); }
const MlpSpec* ModelSpec::mlp() const { return first<MlpSpec>(layers, &LayerSpec::feed_forward); }
const ExpertsSpec* ModelSpec::experts() const { return first<ExpertsSpec>(layers, &LayerSpec::feed_forward); }

bool ModelSpec::stacks_experts(bool by_default) const {
  return experts() != nullptr && (by_default || experts()->is_always_stacked || fused.experts);
}

}  // namespace memplan
