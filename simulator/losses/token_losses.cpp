#include "simulator/losses/token_losses.hpp"

#include <algorithm>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// ms-swift's sequence_parallel/utils.py, ChunkedCrossEntropyLoss. All chunks make the same tensors, so one stands for
// them. In backward, the gradient of the chunk before is still there.
Tensor cross_entropy_in_chunks(const Tensor& logits, const TokenLosses& loss) {
  const Shape chunk{std::min(loss.rows_at_once, logits.size(0)), logits.size(1)};
  const bool has_several = loss.rows_at_once < logits.size(0);
  empty("log_softmax", chunk, logits.dtype());
  Tensor losses = empty("cat", Shape{logits.size(0)}, logits.dtype());
  on_backward(losses, {logits}, {logits}, [chunk, has_several, loss](const Node& node, const Tensor&) {
    const DType dtype = node.saved[0].dtype();
    Tensor gradient = loss.overwrites_logits ? node.saved[0].detach() : empty_like("empty_like", node.saved[0]);
    const Tensor earlier = has_several ? empty("log_softmax_backward", chunk, dtype) : Tensor();
    const Tensor log_probabilities = empty("log_softmax", chunk, dtype);
    const Tensor picked = empty("nll_loss_backward", chunk, dtype);
    empty("log_softmax_backward", chunk, dtype);
    return Gradients{std::move(gradient)};
  });
  return sum(losses, 0);
}

}  // namespace

// ms-swift's trainers/utils.py, per_token_loss_func and per_token_loss_func_sp.
Tensor compute_token_losses(const TokenLosses& loss, Predictor& policy, Batch batch) {
  batch.wanted = Wanted::logits;
  const ModelOutput output = policy.forward(batch);
  const Scoped role(runtime().scope.role, Role::logits);
  const Tensor logits = loss.widens ? to(output.logits, DType::fp32) : output.logits;
  const Tensor rows = reshape(logits, {batch.labels.numel(), logits.size(-1)});
  if (loss.rows_at_once > 0) return cross_entropy_in_chunks(rows, loss);
  Tensor losses = cross_entropy(rows, batch.labels);
  if (loss.copies_labelled) empty_like("index", rows);
  return losses;
}

// LLaMA-Factory's train/trainer_utils.py, asft_loss_func. The policy also computes a loss of its own, which is dropped.
Tensor compute_anchored_loss(Predictor& policy, Predictor& reference, Batch batch) {
  ModelOutput of_reference;  // with its KV cache, since the reference was loaded for inference
  {
    const Scoped no_grad(runtime().grad_enabled, false);
    const Scoped evaluating(runtime().training, false);
    const Scoped wanted(batch.wanted, Wanted::logits);
    const Scoped caches(batch.keeps_kv_cache, true);
    of_reference = reference.forward(batch);
  }
  const ModelOutput output = policy.forward(batch);
  const Scoped role(runtime().scope.role, Role::logits);
  const auto shifted = [](const Tensor& logits) {
    const Tensor kept = contiguous(slice(logits, 1, std::max<Count>(logits.size(1) - 1, 1)));
    return reshape(kept, {kept.numel() / kept.size(-1), kept.size(-1)});
  };
  const Tensor logits = to(output.logits, DType::fp32);
  const Tensor rows = shifted(logits);
  const Tensor anchor_rows = shifted(of_reference.logits);
  const Tensor loss = cross_entropy(rows, batch.labels);
  const Tensor log_probabilities = log_softmax(rows);
  const Tensor wanted = softmax(anchor_rows, anchor_rows.dtype());
  // aten/src/ATen/native/Loss.cpp, kl_div.
  const Tensor own_term = empty_like("xlogy", wanted);
  return add({loss, sum(sum(sub({own_term, mul({wanted, log_probabilities})}), 1), 0)});
}

}  // namespace memplan
