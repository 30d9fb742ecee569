#include "simulator/losses/cut_cross_entropy.hpp"

#include "simulator/models/causal_lm.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {

// Mirrors cut_cross_entropy's transformers/utils.py, apply_lce, then cce.py, LinearCrossEntropyFunction, and
// cce_backward.py, cce_backward_kernel.
FusedHead cut_cross_entropy(CutCrossEntropy options) {
  return [options](const CausalLm& model, const Batch& /*batch*/, const Tensor& last_hidden) {
    static constexpr const char* kOp = "cut_cross_entropy";
    const Tensor& weight = model.lm_head->weight();
    const Tensor hidden = contiguous(to(last_hidden, weight.dtype()));
    const Matrices logits = of_linear(hidden.shape().with(-1, weight.size(0)), weight.size(1));
    const Tensor labelled_rows = empty(kOp, Shape{logits.rows}, DType::int64);
    const Tensor log_sum_exp = empty(kOp, Shape{logits.rows}, DType::fp32);
    const Tensor mean_logits = empty(kOp, Shape{logits.columns}, DType::fp32);
    spend_on(logits, hidden.dtype());
    Tensor loss = empty(kOp, Shape{}, DType::fp32);
    on_backward(
        loss, {hidden, weight}, {hidden, weight, labelled_rows, log_sum_exp, mean_logits},
        [options, logits](const Node& node, const Tensor&) {
          const DType dtype = node.saved[0].dtype();
          for (int pass = node.needs(1) ? 3 : 2; pass > 0; --pass) spend_on(logits, dtype);
          const Tensor order = empty("argsort", Shape{logits.columns}, DType::int32);
          const Tensor hidden_grad = empty_like(kOp, node.saved[0]);
          if (!node.needs(1)) return Gradients{hidden_grad};
          const Tensor sums = empty(kOp, {logits.columns, logits.inner}, options.sums_in_fp32 ? DType::fp32 : dtype);
          return Gradients{hidden_grad, to(sums, dtype)};
        });
    return loss;
  };
}

}  // namespace memplan
