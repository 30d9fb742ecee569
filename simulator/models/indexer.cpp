#include "simulator/models/indexer.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {

Indexer::Indexer(Module& parent, const ModelSpec& model, const IndexerSpec& spec, Count query_rank)
    : Module(parent, "indexer"),
      spec_(spec),
      query_(*this, "wq_b", query_rank, spec.heads * spec.head_dim),
      key_(*this, "wk", model.hidden_size, spec.head_dim),
      key_norm_(*this, "k_norm", spec.head_dim, NormKind::layer),
      head_weights_(*this, "weights_proj", model.hidden_size, spec.heads) {}

Tensor Indexer::choose(const Tensor& hidden, const Tensor& narrow_query, const LayerInputs& inputs) const {
  const Scoped no_grad(runtime().grad_enabled, false);
  const Count samples = hidden.size(0);
  const Count length = hidden.size(1);
  const Tensor projected = query_(narrow_query);
  const Tensor turned = empty("rotate", {samples, length, spec_.heads, inputs.rotary.cos.size(-1)}, projected.dtype());
  const Tensor query = empty("cat", {samples, length * spec_.heads, spec_.head_dim}, projected.dtype());
  const Tensor key = key_norm_(key_(hidden));
  if (inputs.caches()) inputs.collected->kv_cache.push_back(key);
  const Tensor weights = to(head_weights_(hidden), DType::fp32);
  const IndexMask masking = runtime().behaviour.index_mask;
  Tensor scores;
  {
    const Tensor wide_query = to(query, DType::fp32);
    // `matmul` copies the keys for each token that it broadcasts them to, unless there is only one sample.
    const bool copies_keys = masking != IndexMask::added && samples > 1;
    const Tensor keys = empty("reshape", {copies_keys ? samples * length : 0, length, spec_.head_dim},
                              runtime().autocast.value_or(DType::fp32));
    scores = matmul({wide_query, transpose(to(key, DType::fp32), 1, 2)});
  }
  if (masking == IndexMask::chosen_alone) {
    scores = empty_like("relu", mul_scalar(scores));
  } else {
    scores = mul_scalar(scores);
    scores = empty_like("relu", scores);
  }
  const Tensor summed =
      product("bmm", {samples, length, length}, scores.dtype(), {1, spec_.heads, length, samples * length});
  const Shape best{samples, length, std::min(spec_.kept, length)};
  return empty("topk", best, masking == IndexMask::added ? DType::int64 : DType::int32);
}

Selection Indexer::operator()(const Tensor& hidden, const Tensor& narrow_query, const LayerInputs& inputs,
                              Attention kind) const {
  const Tensor indices = call({}, [&](const Tensor&) { return choose(hidden, narrow_query, inputs); });
  const Shape square{hidden.size(0), 1, hidden.size(1), hidden.size(1)};
  const DType dtype = runtime().autocast.value_or(hidden.dtype());
  const IndexMask masking = runtime().behaviour.index_mask;
  // Each layer is handed the choice of the one before, which its checkpoint then holds.
  if (masking != IndexMask::added && inputs.collected != nullptr) inputs.collected->lent.front() = {indices};
  const Tensor chosen = empty("attention_mask", square, masking == IndexMask::added ? dtype : DType::boolean);
  if (masking == IndexMask::added) return {indices, chosen, inputs.mask ? empty_like("add", chosen) : chosen};
  if (kind == Attention::eager) return {indices, chosen, empty("attention_mask", square, dtype)};
  return {indices, chosen, masking == IndexMask::combined ? empty("attention_mask", square, dtype) : chosen};
}

}  // namespace memplan
