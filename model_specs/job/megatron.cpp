#include "model_specs/job/megatron.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace memplan {
namespace {

std::vector<Count> divisors_of(Count number, Count most) {
  std::vector<Count> found;
  for (Count divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

// The widths that tensor parallelism cuts.
std::vector<std::pair<Count, const char*>> cut_widths(const ModelSpec& model, const ParallelLayout& layout) {
  std::vector<std::pair<Count, const char*>> widths;
  if (const AttentionSpec* attention = model.attention()) {
    widths.emplace_back(attention->heads, "heads");
    const bool are_shared = layout.shares_kv_heads && layout.tensor % attention->kv_heads == 0;
    if (!are_shared) widths.emplace_back(attention->kv_heads, "key-value heads");
  }
  if (const MlpSpec* mlp = model.mlp()) widths.emplace_back(mlp->width, "channels of the MLP");
  if (const ExpertsSpec* experts = model.experts()) {
    widths.emplace_back(experts->shared_width, "channels of the shared expert");
  }
  if (const DeltaRuleSpec* rule = model.delta_rule(); rule != nullptr && layout.cuts_linear_attention) {
    widths.emplace_back(rule->key_heads, "linear-attention heads");
  }
  return widths;
}

}  // namespace

std::vector<Count> ParallelLayout::layers_by_chunk(Count layers) const {
  const Count count = pipeline * chunks;
  if (!listed_layers.empty()) {
    const bool covers_model = std::accumulate(listed_layers.begin(), listed_layers.end(), Count{0}) == layers;
    return covers_model && std::ssize(listed_layers) == count ? listed_layers : std::vector<Count>();
  }
  const Count named_stages = (first_stage_layers ? 1 : 0) + (last_stage_layers ? 1 : 0);
  const Count slots = layers + (embedding_counts_as_layer ? 1 : 0) + (loss_counts_as_layer ? 1 : 0);
  const Count rest = slots - first_stage_layers.value_or(0) - last_stage_layers.value_or(0);
  const Count even_chunks = (pipeline - named_stages) * chunks;
  if (rest < 0 || even_chunks < 0 || (even_chunks == 0 ? rest != 0 : rest % even_chunks != 0 || rest == 0)) return {};
  if (first_stage_layers.value_or(0) % chunks != 0 || last_stage_layers.value_or(0) % chunks != 0 ||
      (named_stages > 0 && slots > layers)) {
    return {};
  }
  std::vector<Count> dealt(count, rest / std::max<Count>(even_chunks, 1));
  for (Count chunk = 0; chunk < chunks; ++chunk) {
    if (first_stage_layers) dealt[chunk * pipeline] = *first_stage_layers / chunks;
    if (last_stage_layers) dealt[(chunk + 1) * pipeline - 1] = *last_stage_layers / chunks;
  }
  dealt.front() -= embedding_counts_as_layer ? 1 : 0;
  dealt.back() -= loss_counts_as_layer ? 1 : 0;
  return dealt;
}

double AdamState::device_bytes(DType weights) const {
  const double kept = 1 - offloaded.value_or(0);
  const double moments = kept * static_cast<double>(size_of(first_moment) + size_of(second_moment));
  const auto wide = static_cast<double>(size_of(DType::fp32));
  if (!is_precision_aware) return moments + wide;
  return moments + (offloaded ? kept * wide : static_cast<double>(size_of(master_beside(weights))));
}

std::optional<Misfit> misfit_of(const ParallelLayout& layout, const ModelSpec& model, Count ranks, Count accumulation) {
  for (const auto& [width, what] : cut_widths(model, layout)) {
    if (width % layout.tensor != 0) {
      return Misfit{Setting::tensor_parallel, layout.tensor, fmt::format("does not divide the {} {}", width, what)};
    }
  }
  if (layout.layers_by_chunk(model.depth()).empty()) {
    return Misfit{Setting::pipeline_parallel, layout.pipeline,
                  fmt::format("the {} layers cannot be dealt out to {} chunks as asked", model.depth(),
                              layout.pipeline * layout.chunks)};
  }
  if (ranks % layout.model_ranks() != 0) {
    return Misfit{
        {},
        ranks,
        fmt::format("not a multiple of tensor × pipeline × context parallelism, which is {}", layout.model_ranks())};
  }
  if (layout.chunks > 1 && (layout.pipeline == 1 || accumulation % layout.pipeline != 0)) {
    return Misfit{Setting::pipeline_chunks, layout.chunks,
                  "needs several stages, and a multiple of them as the steps of gradient accumulation"};
  }
  const ExpertsSpec experts = model.experts() ? *model.experts() : ExpertsSpec{.count = 1};
  if (experts.count % layout.experts != 0) {
    return Misfit{Setting::expert_parallel, layout.experts,
                  fmt::format("does not divide the {} experts", model.experts() ? experts.count : 0)};
  }
  if (experts.width % layout.expert_tensor != 0) {
    return Misfit{Setting::expert_tensor_parallel, layout.expert_tensor,
                  fmt::format("does not divide an expert's {} channels", experts.width)};
  }
  if (const Count group = layout.expert_tensor * layout.experts * layout.pipeline;
      model.experts() && ranks % group != 0) {
    return Misfit{
        {}, ranks, fmt::format("not a multiple of expert × tensor × pipeline parallelism, which is {}", group)};
  }
  return std::nullopt;
}

std::vector<ParallelLayout> dividing_layouts(const ModelSpec& model, Count ranks, Count widest, bool cuts_experts) {
  std::vector<ParallelLayout> found;
  for (const Count pipeline : divisors_of(ranks, model.depth())) {
    const Count spare = round_up(model.depth(), pipeline) - model.depth();
    for (const Count tensor : divisors_of(ranks / pipeline, widest)) {
      for (const Count experts : divisors_of(model.experts() ? model.experts()->count : 1, ranks)) {
        const ParallelLayout layout{.tensor = tensor,
                                    .pipeline = pipeline,
                                    .experts = experts,
                                    .expert_tensor = cuts_experts ? tensor : 1,
                                    .splits_sequence = tensor > 1,
                                    .embedding_counts_as_layer = spare == 2,
                                    .loss_counts_as_layer = spare > 0};
        if (!misfit_of(layout, model, ranks, 1)) found.push_back(layout);
      }
    }
  }
  return found;
}

}  // namespace memplan
