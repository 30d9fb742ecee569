#include "simulator/losses/log_probabilities.hpp"

#include <algorithm>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/loop.hpp"
#include "simulator/tensors/runtime.hpp"

namespace memplan {

Tensor without_last_token(const Tensor& sequences) {
  return slice(sequences, 1, std::max<Count>(sequences.size(1) - 1, 1));
}

// Rows of fp32 logits each get a log-sum-exp. That is unstable in 16 bits, so such rows each get a log-softmax.
Tensor selective_log_softmax(const Tensor& logits) {
  const bool is_wide = logits.dtype() == DType::fp32;
  Tensor total = is_wide ? sum(gather(logits), 0) : Tensor();
  Tensor log_probabilities;
  for (const Tensor& row : unbind(logits)) {
    if (!is_wide) log_probabilities = autocast_log_softmax(row);
    const Tensor of_row = is_wide ? logsumexp(row) : gather(log_probabilities);
    total = total ? add({total, of_row}) : of_row;
  }
  // Each caller then zeroes the prompts' scores through a mask, which autograd saves.
  const Tensor mask = empty("eq", {logits.size(0), logits.size(1)}, DType::boolean);
  const Tensor masked = total.detach();
  on_backward(masked, {total}, {mask}, [](const Node&, const Tensor& grad) { return Gradients{grad}; });
  return masked;
}

void measure_entropy(const Tensor& logits, Count rows_at_once) {
  const Scoped no_grad(runtime().grad_enabled, false);
  const Count rows = logits.numel() / logits.size(-1);
  const Tensor flat = reshape(logits, {rows, logits.size(-1)});
  const Tensor chunk = flat.alias(Shape{std::min(rows, rows_at_once), logits.size(-1)});
  Tensor log_probabilities;
  repeat(ceil_div(rows, rows_at_once), log_probabilities, [&] {
    log_probabilities = log_softmax(chunk);
    sum(mul({exp(log_probabilities), log_probabilities}), -1);
  });
}

void measure_entropy_and_accuracy(const ModelLossWithMetrics& loss, const Tensor& logits) {
  using enum ModelLossWithMetrics::Entropy;
  const Scoped no_grad(runtime().grad_enabled, false);
  const Scoped role(runtime().scope.role, Role::logits);
  const auto shifted = [&] {
    return loss.copies_logits ? contiguous(without_last_token(logits)) : without_last_token(logits);
  };
  const bool lacks_kernel = loss.entropy == in_kernel && runtime().device.platform != Platform::cuda;
  const Tensor measured = loss.entropy == of_shifted_logits || lacks_kernel ? shifted() : Tensor();
  if (measured) measure_entropy(measured);
  if (loss.entropy == of_all_logits) measure_entropy(logits);
  if (loss.entropy == by_sample) measure_entropy(logits, logits.size(1));
  pick(shifted(), 1);
}

}  // namespace memplan
