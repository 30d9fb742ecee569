#include "simulator/strategies/model_share.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "simulator/strategies/tuning.hpp"

namespace memplan {

ModelSpec with_cut_projections(ModelSpec model, Count tensor_ranks) {
  for (LayerSpec& layer : model.layers) {
    if (auto* attention = std::get_if<AttentionSpec>(&layer.mixer)) {
      attention->heads /= tensor_ranks;
      attention->kv_heads = ceil_div(attention->kv_heads, tensor_ranks);
    }
    if (auto* mlp = std::get_if<MlpSpec>(&layer.feed_forward)) mlp->width = ceil_div(mlp->width, tensor_ranks);
  }
  model.share.tensor = tensor_ranks;
  return model;
}

ModelSpec megatron_chunk(const ModelSpec& model, const ParallelLayout& layout, Count chunk) {
  const std::vector<Count> dealt = layout.layers_by_chunk(model.depth());
  const Count first = std::accumulate(dealt.begin(), dealt.begin() + chunk, Count{0});
  ModelSpec part = with_cut_projections(model, layout.tensor);
  part.share = {layout.tensor,
                layout.splits_sequence ? layout.tensor : 1,
                layout.context,
                layout.experts,
                layout.expert_tensor,
                chunk == 0,
                chunk + 1 == std::ssize(dealt)};
  const LayerSpec last = part.layers.back();
  part.layers = {part.layers.begin() + first, part.layers.begin() + first + dealt[chunk]};
  if (!part.share.has_head) part.head.further_tokens = 0;
  part.layers.insert(part.layers.end(), part.head.further_tokens, last);
  part.vocabulary = ceil_div(model.vocabulary, layout.tensor);
  part.head.ties_embeddings &= part.share.has_embedding && part.share.has_head;
  part.names.gate_up = "gate_up_proj";
  if (!part.share.has_embedding) part.vision.reset();
  for (LayerSpec& layer : part.layers) {
    if (auto* attention = std::get_if<AttentionSpec>(&layer.mixer); attention != nullptr && !attention->gates_output) {
      attention->projections = Projections::split;
    }
    if (auto* rule = std::get_if<DeltaRuleSpec>(&layer.mixer); rule != nullptr && layout.cuts_linear_attention) {
      rule->key_heads /= layout.tensor;
      rule->value_heads /= layout.tensor;
    }
    if (auto* experts = std::get_if<ExpertsSpec>(&layer.feed_forward)) {
      experts->width /= layout.expert_tensor;
      experts->shared_width /= layout.tensor;
    }
  }
  return part;
}

void cut_linear_layers(const CausalLm& model, bool fuses_accumulation) {
  const ModelShare& share = model.spec().share;
  const bool is_megatrons = model.spec().fused.is_megatrons;
  for (Linear* layer : model.all<Linear>()) {
    const std::string& name = layer->name();
    if (mentions_any(name, {"visual"}) || name.ends_with("gate") || (layer == model.lm_head && !is_megatrons)) continue;
    const bool by_rows = mentions_any(name, {".o_proj", "out_proj", "down_proj"});
    // Of an adapter's two layers, only the one on the side that is cut is cut too.
    const bool is_whole = mentions_any(name, {"q_a_proj", "kv_a_proj", by_rows ? "lora_B" : "lora_A"});
    layer->parallel = {by_rows ? ParallelLinear::Cut::rows : ParallelLinear::Cut::columns, is_whole ? 1 : share.tensor,
                       is_whole ? 1 : share.sequence, fuses_accumulation && layer != model.lm_head};
  }
}

std::vector<Count> representative_stages(const ModelSpec& model, const ParallelLayout& layout) {
  const std::vector<Count> dealt = layout.layers_by_chunk(model.depth());
  std::vector<std::multiset<std::pair<LayerSpec::MixerKind, bool>>> contents(layout.pipeline);
  Count layer = 0;
  for (Count chunk = 0; chunk < std::ssize(dealt); ++chunk) {
    for (const Count end = layer + dealt[chunk]; layer < end; ++layer) {
      contents[chunk % layout.pipeline].emplace(model.layers[layer].mixer_kind(),
                                                model.layers[layer].experts() != nullptr);
    }
  }
  std::vector<Count> stages;
  for (Count stage = 0; stage < layout.pipeline; ++stage) {
    const bool is_end = stage == 0 || stage + 1 == layout.pipeline;
    if (is_end || std::find(contents.begin() + 1, contents.end(), contents[stage]) - contents.begin() == stage) {
      stages.push_back(stage);
    }
  }
  return stages;
}

}  // namespace memplan
