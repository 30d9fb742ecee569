#include "simulator/losses/language_loss.hpp"

#include <algorithm>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/runtime.hpp"

namespace memplan {
namespace {

Tensor shifted_loss(const Tensor& logits, const Tensor& labels, LossKind kind) {
  const Count predicted = std::max<Count>(labels.size(1) - 1, 1);
  const Tensor targets = contiguous(slice(labels, 1, predicted));
  const Shape rows{targets.numel(), logits.size(-1)};
  Tensor shifted = slice(logits, 1, predicted);
  if (is_masked(kind)) {  // the real tokens' rows are copied out
    shifted = reshape(gather_rows(shifted, empty("nonzero", Shape{shifted.size(0)}, DType::int64)), rows);
  } else {
    shifted = reshape(contiguous(shifted), rows);
  }
  if (kind != LossKind::z_loss) return cross_entropy(shifted, targets);
  const Tensor largest = sum(pick(shifted, 1), 0);
  return add({cross_entropy(shifted, targets), largest});
}

// Axolotl's monkeypatch/loss/chunked.py. Each chunk's loss is compiled, and is taken to keep only its 16-bit logits.
// A chunk of several samples is a copy.
Tensor chunked_loss(const Tensor& logits) {
  const Tensor whole = split(logits, 1, Shape{logits.size(1)}).front();
  const Tensor chunks = logits.size(0) > 1 ? clone(whole) : whole;
  Tensor loss = empty("cross_entropy", Shape{}, DType::fp32);
  on_backward(loss, {chunks}, {chunks},
              [](const Node& node, const Tensor&) { return like_inputs("cross_entropy", node); });
  return loss;
}

}  // namespace

Tensor language_loss(const ModelSpec& spec, Tensor& logits, const Tensor& labels) {
  const LossKind kind =
      is_masked(spec.head.loss) && runtime().behaviour.family_shares_loss ? LossKind::standard : spec.head.loss;
  if (kind == LossKind::chunked) return chunked_loss(logits);
  if (kind == LossKind::unwidened || kind == LossKind::masked_unwidened || kind == LossKind::z_loss) {
    return shifted_loss(logits, labels, kind);
  }
  const DType dtype = logits.dtype();
  const Tensor wide = to(logits, DType::fp32);
  if (kind != LossKind::standard) logits = wide;
  if (kind != LossKind::standard || runtime().behaviour.loss_shifts_logits) {
    Tensor loss = shifted_loss(wide, labels, kind);
    if (kind == LossKind::widened_for_a_moment) logits = to(wide, dtype);
    return loss;
  }
  const Tensor padded = empty("pad", labels.shape().with(-1, labels.size(-1) + 1), DType::int64);
  const Tensor shifted = contiguous(slice(padded, -1, labels.size(-1)));
  const Tensor rows = reshape(wide, {labels.numel(), wide.size(-1)});
  return spec.liger.cross_entropy ? liger_cross_entropy(rows) : cross_entropy(rows, shifted);
}

}  // namespace memplan
