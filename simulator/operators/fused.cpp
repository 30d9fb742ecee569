#include "simulator/operators/fused.hpp"

#include "simulator/operators/aclnn.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

Gradients fused_gradients(const char* op, const Node& node) {
  Gradients grads = like_inputs(op, node);
  aclnn::run_fused_kernel({node.saved.data()});
  return grads;
}

}  // namespace

Tensor fused_rms_norm(Operand input, const Tensor& weight) {
  const Tensor given = input.take();
  // torch_npu saves a strided input as it is, and so keeps all that it is a view of.
  const Tensor x =
      given.layout().is_contiguous() || aclnn::is_in_use() ? given : empty("contiguous", given.shape(), given.dtype());
  Tensor y = empty("rms_norm", x.shape(), x.dtype());
  const Tensor scales = empty("rms_norm", x.shape().with(-1, 1), DType::fp32);
  aclnn::run_fused_kernel({&x});
  on_backward(y, {given, weight}, {x, scales},
              [](const Node& node, const Tensor&) { return fused_gradients("rms_norm_backward", node); });
  return y;
}

Tensor fused_rotate(Operand states) {
  const Tensor x = states.take();
  Tensor y = aclnn::is_in_use() ? aclnn::vector_result("rotary", x.shape(), x.dtype(), {&x}) : empty_like("rotary", x);
  const bool saves_input = aclnn::is_in_use();  // for the tables' gradients, needed or not
  on_backward(y, {x}, {saved_if(saves_input, x)},
              [](const Node&, const Tensor& grad) { return Gradients{empty_like("rotary_backward", grad)}; });
  return y;
}

Tensor fused_swiglu(Operand gate_and_up) {
  const Tensor x = gate_and_up.take();
  Tensor y = empty("swiglu", x.shape().with(-1, x.size(-1) / 2), x.dtype());
  aclnn::run_fused_kernel({&x});
  on_backward(y, {x}, {x}, [](const Node& node, const Tensor&) { return fused_gradients("swiglu_backward", node); });
  return y;
}

Tensor permute_tokens(Operand tokens, Count rows) {
  const Tensor x = tokens.take();
  Tensor y = empty("permute", x.shape().with(0, rows), x.dtype());
  const Tensor places = empty("permute", Shape{rows}, DType::int32);
  on_backward(y, {x}, {places}, [](const Node& node, const Tensor&) { return like_inputs("permute_backward", node); });
  return y;
}

Tensor unpermute_tokens(Operand copies, Count rows, const Tensor& weights) {
  const Tensor x = copies.take();
  Tensor y = empty("unpermute", x.shape().with(0, rows), x.dtype());
  on_backward(y, {x, weights}, {saved_if(bool{weights}, x)},
              [](const Node& node, const Tensor&) { return like_inputs("unpermute_backward", node); });
  return y;
}

Tensor parallel_cross_entropy(const Tensor& logits, FusedKernels::Loss kind) {
  using Loss = FusedKernels::Loss;
  const Tensor kept = kind == Loss::in_place ? logits : empty("softmax", logits.shape(), DType::fp32);
  spend_in_place(kept.bytes());
  Tensor loss = empty("cross_entropy", logits.shape().with(-1, 1), DType::fp32);
  on_backward(loss, {logits}, {kept}, [kind](const Node& node, const Tensor&) {
    spend_in_place(node.saved[0].bytes());
    // torch.compile copies the softmax before it writes into it (fusions/fused_cross_entropy.py, calculate_gradients).
    const Tensor copy = kind == Loss::compiled ? empty_like("index_put", node.saved[0]) : Tensor();
    return kind == Loss::in_place ? Gradients{node.saved[0].detach()} : like_inputs("cross_entropy_backward", node);
  });
  return loss;
}

}  // namespace memplan
