#include "simulator/losses/fused_heads.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "simulator/losses/log_probabilities.hpp"
#include "simulator/models/causal_lm.hpp"
#include "simulator/operators/autocast.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

constexpr const char* kTiled = "chunked_logprob";
constexpr Count kTileRows = 4096;
constexpr Count kTileColumns = 32768;
constexpr Count kCheckpointedRows = 256;

// Calls `run` with the size of each chunk. The later chunks repeat the second, and are only charged for.
template <typename Run>
void for_each_chunk(Count total, Count chunk, Run run) {
  Scope& scope = runtime().scope;
  run(std::min(total, chunk));
  if (total <= chunk) return;
  const Scoped stands_for(scope.repeats, scope.repeats * (ceil_div(total, chunk) - 1));
  run(std::min(total - chunk, chunk));
}

// `hidden[mask]`. At worst every token but padding has a label.
Tensor labelled_rows(const Tensor& hidden, Count padding) {
  const Count rows = std::max<Count>(hidden.numel() / hidden.size(-1) - padding, 1);
  const Tensor mask = empty("ne", hidden.shape().with(-1, 1), DType::boolean);
  Tensor chosen = empty("index", {rows, hidden.size(-1)}, hidden.dtype());
  on_backward(chosen, {hidden}, {mask},
              [](const Node& node, const Tensor&) { return like_inputs("index_backward", node); });
  return chosen;
}

Tensor cast_rows(const Tensor& matrix, Count rows, DType dtype) {
  return matrix.dtype() == dtype ? Tensor() : empty("to", {rows, matrix.size(1)}, dtype);
}

// Triton's kernels work in place. Other devices spell the same out in so many fp32 tiles at once (_forward_tile and
// _backward_tile).
void fold_tile(const Shape& tile, DType dtype, int temporaries) {
  spend_in_place(tile.numel() * size_of(dtype));
  if (runtime().device.platform == Platform::cuda) return;
  std::vector<Tensor> alive = {empty(kTiled, tile, DType::boolean), empty(kTiled, tile, DType::boolean)};
  for (int i = 0; i < temporaries; ++i) alive.push_back(empty(kTiled, tile, DType::fp32));
}

// _addmm_fp32: adds the product of a tile and so many rows to a gradient.
void add_tile_product(const Shape& tile, Count rows, Count width, DType dtype, bool widens) {
  spend_on({tile[0], width, tile[1]}, widens ? DType::fp32 : dtype);
  if (!widens || dtype == DType::fp32) return;
  const Tensor wide = empty("to", tile, DType::fp32);
  empty("to", {rows, width}, DType::fp32);
}

Gradients tiled_gradients(const Node& node, const Tensor& weight, DType dtype, bool widens) {
  const Tensor& hidden = node.saved[0];
  const Count width = weight.size(1);
  const Tensor hidden_grad = node.needs(0) ? empty(kTiled, hidden.shape(), DType::fp32) : Tensor();
  const Tensor weight_grad = node.needs(1) ? empty(kTiled, weight.shape(), DType::fp32) : Tensor();
  const Tensor tiles = empty(kTiled, {std::min(hidden.size(0), kTileRows), kTileColumns}, dtype);
  Tensor hidden_part;
  Tensor weight_part;
  for_each_chunk(hidden.size(0), kTileRows, [&](Count rows) {
    hidden_part = cast_rows(hidden, rows, dtype);
    for_each_chunk(weight.size(0), kTileColumns, [&](Count columns) {
      weight_part = cast_rows(weight, columns, dtype);
      use_cublas();
      spend_on({rows, width, columns}, dtype);
      fold_tile({rows, columns}, dtype, 7);
      if (hidden_grad) add_tile_product({rows, columns}, columns, width, dtype, widens);
      if (weight_grad) add_tile_product({rows, columns}, rows, width, dtype, widens);
    });
  });
  // The variables end the loops with its last chunks.
  hidden_part.reset();
  weight_part.reset();
  hidden_part = cast_rows(hidden, (hidden.size(0) - 1) % kTileRows + 1, dtype);
  weight_part = cast_rows(weight, (weight.size(0) - 1) % kTileColumns + 1, dtype);
  return {hidden_grad ? to(hidden_grad, hidden.dtype()) : Tensor(),
          weight_grad ? to(weight_grad, weight.dtype()) : Tensor()};
}

Tensor tiled_log_probabilities(const Tensor& hidden, const Tensor& weight, bool widens) {
  constexpr Count kRunningSums = 11;
  const DType dtype = runtime().autocast.value_or(hidden.dtype());
  const Tensor sums = empty(kTiled, {kRunningSums, hidden.size(0)}, DType::fp32);
  const Tensor tiles = empty(kTiled, {std::min(hidden.size(0), kTileRows), kTileColumns}, dtype);
  Tensor hidden_part;
  for_each_chunk(hidden.size(0), kTileRows, [&](Count rows) {
    hidden_part = cast_rows(hidden, rows, dtype);
    for_each_chunk(weight.size(0), kTileColumns, [&](Count columns) {
      {
        const Tensor weight_part = cast_rows(weight, columns, dtype);
        use_cublas();
        spend_on({rows, weight.size(1), columns}, dtype);
      }
      fold_tile({rows, columns}, dtype, 4);
    });
  });
  const auto of_rows = [&](DType kind) { return empty(kTiled, Shape{hidden.size(0)}, kind); };
  const Tensor result = of_rows(DType::fp32);
  const std::array kept = {of_rows(DType::int64), of_rows(DType::fp32), of_rows(DType::fp32), of_rows(DType::fp32)};
  // It saves the parameter itself and no view of it, so offloading leaves the weight alone.
  on_backward(result, {hidden, weight}, {hidden, kept[0], kept[1], kept[2], kept[3]},
              [weight, dtype, widens](const Node& node, const Tensor&) {
                return tiled_gradients(node, weight, dtype, widens);
              });
  // Each result then goes back to its token's place.
  const Tensor mask = of_rows(DType::boolean);
  Tensor placed = empty_like("masked_scatter", result);
  on_backward(placed, {result}, {mask},
              [](const Node& node, const Tensor&) { return like_inputs("masked_select", node); });
  return placed;
}

Tensor as_leaf(const Tensor& tensor, bool requires_grad) {
  Tensor leaf = tensor.detach();
  leaf.set_requires_grad(requires_grad);
  return leaf;
}

struct ChunkKind {
  bool widens_weight = false;
  bool caps_logits = false;
};

// The start of _chunk.
Tensor chunk_logits(const Tensor& hidden, const Tensor& weight, ChunkKind kind) {
  const DType dtype = kind.widens_weight ? DType::fp32 : hidden.dtype();
  return matmul({to(hidden, dtype), transpose(to(weight, dtype), 0, 1)});
}

// The rest of _chunk. Its entropy is only logged, but a recomputation goes through that too.
Tensor chunk_loss(Tensor logits, ChunkKind kind) {
  if (!kind.widens_weight) logits = to(logits, DType::fp32);
  if (kind.caps_logits) cap_softly(logits);
  const Tensor log_probabilities = autocast_log_softmax(logits);
  mul({exp(log_probabilities.detach()), log_probabilities.detach()});
  return sum(gather(log_probabilities), 0);
}

Gradients checkpointed_gradients(const Node& node, const Tensor& head, ChunkKind kind,
                                 std::optional<DType> autocast_dtype, Hooks* hooks) {
  const Tensor hidden = as_leaf(node.saved[0], node.needs(0));
  const Tensor weight = as_leaf(head, node.needs(1));
  // trainer/utils.py, maybe_gather_lm_head_ctx, surrounds the product. Without a copy, its view outlasts that.
  const bool is_copied = kind.widens_weight && weight.dtype() != DType::fp32;
  const auto gathered_if = [&](bool wanted, const std::function<void()>& use) {
    wanted&& hooks != nullptr ? hooks->while_gathered(head.impl()->parameter, use) : use();
  };
  const auto run_again = [&](Count rows) {
    Tensor loss;
    {
      const Scoped with_grad(runtime().grad_enabled, true);
      const Scoped<SavedTensorHooks*> not_offloaded(runtime().saved_tensor_hooks, nullptr);
      const Autocast autocast(autocast_dtype);
      gathered_if(is_copied, [&] { loss = chunk_logits(slice(hidden, 0, rows), weight, kind); });
      loss = chunk_loss(std::move(loss), kind);
    }
    const bool adds_to_first = static_cast<bool>(weight.grad());
    backward(loss, empty_like("ones", loss));
    // Without a cast, the first chunk's gradient is a view, to which autograd cannot add in place
    // (torch/csrc/autograd/input_buffer.cpp, accumulate).
    if (!adds_to_first || weight.dtype() != DType::fp32) return;
    const Tensor second = empty_like("to", weight);
    empty_like("add", weight);
  };
  for_each_chunk(hidden.size(0), kCheckpointedRows,
                 [&](Count rows) { gathered_if(!is_copied, [&] { run_again(rows); }); });
  return {hidden.grad(), weight.grad()};
}

// LigerFusedLinearPreferenceBase.chunk_forward.
Tensor score_pair(const Tensor& pair, const Tensor& weight, Tensor& logits) {
  logits = matmul({pair, transpose(weight, 0, 1)});
  return sum(gather(log_softmax(to(logits, DType::fp32))), 0);
}

}  // namespace

FusedHead tiled_head(const TiledLogProbabilities& tiles) {
  return [tiles](const CausalLm& model, const Batch& batch, const Tensor& hidden) {
    return tiled_log_probabilities(labelled_rows(without_last_token(hidden), batch.shape.padding),
                                   model.lm_head->weight(), tiles.widens_tiles);
  };
}

FusedHead checkpointed_head(const CheckpointedLoss& loss) {
  return [loss](const CausalLm& model, const Batch& /*batch*/, const Tensor& hidden) {
    const ChunkKind kind{.widens_weight = loss.widens_weight, .caps_logits = model.spec().head.caps_logits};
    const Tensor& weight = model.lm_head->weight();
    const Tensor rows = labelled_rows(contiguous(without_last_token(hidden)), 0);
    for_each_chunk(rows.size(0), kCheckpointedRows, [&](Count count) {
      const Scoped no_grad(runtime().grad_enabled, false);
      chunk_loss(chunk_logits(slice(rows, 0, count), weight, kind), kind);
    });
    Tensor total = empty("nll_loss", Shape{}, DType::fp32);
    on_backward(
        total, {rows, weight}, {rows},
        [weight, kind, dtype = runtime().autocast, hooks = runtime().module_hooks](const Node& node, const Tensor&) {
          return checkpointed_gradients(node, weight, kind, dtype, hooks);
        });
    return total;
  };
}

Tensor liger_preference_loss(const Tensor& hidden, const Tensor& weight, const Tensor& reference_weight) {
  constexpr const char* kOp = "liger_preference_loss";
  const Shape pair_shape{2 * hidden.size(1), hidden.size(2)};
  const Tensor weight_grad = weight.requires_grad() ? empty_like(kOp, weight) : Tensor();
  Tensor hidden_grads;
  for_each_chunk(hidden.size(0), 2, [&](Count /*rows*/) {
    const Scoped with_grad(runtime().grad_enabled, true);
    const Tensor pair = as_leaf(empty("cat", pair_shape, hidden.dtype()), true);
    const Tensor reference_pair = empty("cat", pair_shape, hidden.dtype());
    Tensor logits;
    const Tensor loss = score_pair(pair, as_leaf(weight, weight.requires_grad()), logits);
    {
      const Scoped no_grad(runtime().grad_enabled, false);
      Tensor reference_logits;
      score_pair(reference_pair, reference_weight, reference_logits);
    }
    logits.reset();
    backward(loss, empty_like("ones", loss));
    if (!hidden_grads) hidden_grads = empty(kOp, hidden.shape(), hidden.dtype());
  });
  const Tensor hidden_grad = empty_like("cat", hidden_grads);
  Tensor loss = empty(kOp, Shape{}, DType::fp32);
  // The loss has been divided by the number of micro-steps, so backward scales copies of the gradients.
  on_backward(loss, {hidden, weight}, {hidden_grad, weight_grad},
              [](const Node& node, const Tensor&) { return like_inputs("mul", node); });
  return loss;
}

}  // namespace memplan
