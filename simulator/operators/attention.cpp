#include "simulator/operators/attention.hpp"

#include <array>

#include "simulator/operators/aclnn.hpp"
#include "simulator/operators/autocast.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

constexpr Count kFlashRowTile = 128;
constexpr Count kEfficientStatisticsTile = 32;
constexpr Count kEfficientBiasAlignment = 16;
constexpr Count kAscendMaskSide = 2048;

// The kernels' own view of a call, whatever the order of the dimensions.
struct Problem {
  Count tokens = 0;
  Count tiled_rows = 0;  // tokens, with each sample filled up to whole tiles
  Count heads = 0;
  Count kv_heads = 0;
  Count head_dim = 0;
  Count keys = 0;  // that a query meets, on average
};

Problem batched(Count batch, Count length, Count heads, Count kv_heads, Count head_dim) {
  return {batch * length, batch * round_up(length, kFlashRowTile), heads, kv_heads, head_dim, ceil_div(length, 2)};
}

// Forward has two products. Backward has five, since it works the scores out again.
enum class Products { forward = 2, backward = 5 };

void spend_on(const Problem& problem, Products products) {
  const auto scores = static_cast<double>(problem.tokens * problem.heads * problem.keys);
  runtime().spend(&Work::attention_flops,
                  2 * scores * static_cast<double>(problem.head_dim * static_cast<Count>(products)));
}

Gradients like_saved_inputs(const char* op, const Node& node) {
  return {empty_like(op, node.saved[0]), empty_like(op, node.saved[1]), empty_like(op, node.saved[2])};
}

Tensor flash_kernel(const Tensor& q, const Tensor& k, const Tensor& v, const Problem& problem) {
  spend_on(problem, Products::forward);
  Tensor output = empty_like("flash_attention", q);
  const Tensor log_sum_exp = empty("flash_attention", {problem.heads, problem.tokens}, DType::fp32);
  on_backward(output, {q, k, v}, {q, k, v, output, log_sum_exp}, [problem](const Node& node, const Tensor& grad) {
    constexpr const char* kOp = "flash_attention_backward";
    const auto& [tokens, tiled_rows, heads, kv_heads, head_dim, keys] = problem;
    spend_on(problem, Products::backward);
    Gradients grads = like_saved_inputs(kOp, node);
    const Count tiled_head = round_up(head_dim, head_dim <= 128 ? 32 : 64);
    const Count expanded_tokens = heads == kv_heads ? 0 : node.saved[1].numel() / (kv_heads * head_dim);
    const std::array scratch = {workspace(kOp, {tiled_rows, heads}, DType::fp32),
                                workspace(kOp, {tiled_rows, heads, tiled_head}, DType::fp32),
                                workspace(kOp, {expanded_tokens, heads, head_dim}, grad.dtype()),
                                workspace(kOp, {expanded_tokens, heads, head_dim}, grad.dtype())};
    return grads;
  });
  return output;
}

Tensor ascend_kernel(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask, const Problem& problem,
                     Count dropped_elements) {
  constexpr const char* kOp = "npu_fusion_attention";
  spend_on(problem, Products::forward);
  Tensor output = empty(kOp, q.shape().with(-1, v.size(-1)), q.dtype());
  const Tensor statistics = empty(kOp, {problem.tokens, problem.heads, aclnn::kAttentionStatistics}, DType::fp32);
  const auto dropout_bits = [=] { return workspace(kOp, {ceil_div(dropped_elements, 8)}, DType::boolean); };
  const Tensor bits = dropout_bits();
  aclnn::run_attention(q, k, v);
  on_backward(output, {q, k, v}, {q, k, v, output, statistics, mask}, [=](const Node& node, const Tensor& grad) {
    spend_on(problem, Products::backward);
    const Tensor same_bits = dropout_bits();
    const auto like = [](const Tensor& input) {
      return empty("npu_fusion_attention_grad", input.shape(), input.dtype());
    };
    Gradients grads = {like(node.saved[0]), like(node.saved[1]), like(node.saved[2])};
    aclnn::run_attention_backward(node.saved[0], node.saved[1], node.saved[2], grad);
    return grads;
  });
  return output;
}

// Its results lie in memory as [batch, length, heads, head_dim].
Tensor length_major(const char* op, const Tensor& like) {
  const Layout layout = Layout::contiguous({like.size(0), like.size(2), like.size(1), like.size(3)});
  return empty(op, layout.transposed(1, 2), like.dtype());
}

// The kernel wants the mask's rows aligned, so each call pads a copy of its own, which it saves
// (aten/src/ATen/native/transformers/attention.cpp, preprocess_mask).
Tensor aligned(Operand given) {
  Tensor mask = given.take();
  if (!mask || mask.size(-1) % kEfficientMaskAlignment == 0) return mask;
  return pad(mask, -1, round_up(mask.size(-1), kEfficientMaskAlignment));
}

Tensor efficient_kernel(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask, const Problem& problem) {
  constexpr const char* kOp = "efficient_attention";
  spend_on(problem, Products::forward);
  const Count length = q.size(2);
  Tensor output = length_major(kOp, without_data(q.shape().with(-1, v.size(-1)), q.dtype()));
  const Count statistics = needs_grad({q, k, v}) ? round_up(length, kEfficientStatisticsTile) : 0;
  const Tensor log_sum_exp = empty(kOp, {q.size(0), q.size(1), statistics}, DType::fp32);
  const Shape scores{q.size(0), q.size(1), length, round_up(length, kEfficientBiasAlignment)};
  const Tensor bias = mask ? expand(mask.detach(), mask.shape().with(1, q.size(1))) : Tensor();
  on_backward(output, {q, k, v, mask}, {q, k, v, output, log_sum_exp, bias}, [=](const Node& node, const Tensor& grad) {
    constexpr const char* kBackward = "efficient_attention_backward";
    spend_on(problem, Products::backward);
    Gradients grads = {length_major(kBackward, node.saved[0]), length_major(kBackward, node.saved[1]),
                       length_major(kBackward, node.saved[2])};
    if (node.needs(3)) grads[3] = empty(kBackward, scores, grad.dtype());
    const Tensor query_tiles =
        workspace(kBackward, {problem.tiled_rows, problem.heads, round_up(problem.head_dim, 64)}, DType::fp32);
    return grads;
  });
  return output;
}

Tensor additive(const Tensor& mask, DType dtype) {
  return mask && mask.dtype() == DType::boolean ? empty("where", mask.shape(), dtype) : mask;
}

Tensor math_kernel(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& given_mask, double dropout_rate) {
  const Tensor q_wide = to(q, DType::fp32);
  const Tensor k_wide = to(k, DType::fp32);
  const Tensor v_wide = to(v, DType::fp32);
  const Tensor query = mul_scalar(q_wide);
  Tensor mask = given_mask;
  if (!mask) {
    mask = empty_like("tril", empty("ones", {q.size(2), q.size(2)}, DType::boolean));
    mask = additive(mask, DType::fp32);
  }
  const Tensor key = repeat_heads(k_wide, q.size(1) / k.size(1));
  const Tensor value = repeat_heads(v_wide, q.size(1) / k.size(1));
  Tensor weights = matmul({query, mul_scalar(transpose(key, 2, 3))});
  weights = safe_softmax(weights);
  weights = dropout(weights, dropout_rate);
  const Tensor returned_weights = to(weights, q.dtype());
  return to(matmul({weights, value}), q.dtype());
}

}  // namespace

SdpaKernel choose_sdpa_kernel(const Device& device, const SdpaCase& call) {
  if (device.platform == Platform::ascend) {
    // op-plugin's ScaledDotProductAttentionKernelNpuOpApi.cpp, scaled_dot_product_attention.
    return device.has_flash_attention && !call.has_float_mask ? SdpaKernel::ascend_fused : SdpaKernel::math;
  }
  const bool is_ampere_or_later = device.compute_capability >= 80;
  const bool has_large_shared_memory = device.compute_capability % 10 == 0 && device.compute_capability < 120;
  const bool needs_large_shared_memory = call.head_dim > 192 && (call.head_dim <= 224 || call.drops_out);
  const bool head_fits = call.head_dim <= kFlashLargestHead && (has_large_shared_memory || !needs_large_shared_memory);
  if (is_ampere_or_later && !call.has_mask && is_16_bit(call.dtype) && head_fits && !call.has_narrower_values) {
    return SdpaKernel::flash;
  }
  if (call.has_fewer_kv_heads || call.rules_out_efficient || (call.dtype == DType::bf16 && !is_ampere_or_later)) {
    return SdpaKernel::math;
  }
  return SdpaKernel::efficient;
}

Tensor sdpa(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask, double dropout_rate,
            bool lacks_batch) {
  const Tensor bias = mask && mask.dtype() != DType::boolean ? autocast_down(mask) : mask;
  const Tensor v = autocast_down(value);
  const Tensor k = autocast_down(key);
  const Tensor q = autocast_down(query);
  const Scoped no_autocast(runtime().autocast, std::nullopt);
  Problem problem = batched(q.size(0), q.size(2), q.size(1), k.size(1), q.size(3));
  if (mask) problem.keys = k.size(2);  // it cannot skip what a mask hides

  const SdpaCase call{.dtype = q.dtype(),
                      .head_dim = problem.head_dim,
                      .has_mask = static_cast<bool>(mask),
                      .has_float_mask = mask && is_float(mask.dtype()),
                      .has_fewer_kv_heads = problem.kv_heads != problem.heads,
                      .has_narrower_values = v.size(3) != q.size(3),
                      .rules_out_efficient = mask && (lacks_batch || !runtime().behaviour.efficient_kernel_takes_mask),
                      .drops_out = dropout_rate > 0};
  switch (choose_sdpa_kernel(runtime().device, call)) {
    case SdpaKernel::flash: return flash_kernel(q, k, v, problem);
    case SdpaKernel::efficient: return efficient_kernel(q, k, v, aligned(additive(bias, q.dtype())), problem);
    case SdpaKernel::math: return math_kernel(q, k, v, additive(bias, q.dtype()), dropout_rate);
    case SdpaKernel::ascend_fused: break;
  }
  const Tensor inverted =
      empty("logical_not", mask ? mask.shape() : Shape{kAscendMaskSide, kAscendMaskSide}, DType::boolean);
  return ascend_kernel(q, k, v, inverted, problem, dropout_rate > 0 ? problem.tokens * problem.heads * q.size(2) : 0);
}

Tensor flash_attention(const Tensor& query, const Tensor& key, const Tensor& value, Count sequences,
                       double dropout_rate, Count window) {
  const Count tokens = query.numel() / (query.size(-2) * query.size(-1));
  const Count length = ceil_div(tokens, sequences);
  Problem problem = batched(sequences, length, query.size(-2), key.size(-2), query.size(-1));
  problem.keys += (key.numel() / (key.size(-2) * key.size(-1)) - tokens) / sequences;  // that other ranks have
  if (window > 0 && window < length) problem.keys = window - window * window / (2 * length);
  if (query.shape().rank() == 3) {
    problem.tokens = tokens;
    problem.tiled_rows = tokens + kFlashRowTile * sequences;
  }
  Runtime& state = runtime();
  if (state.device.platform == Platform::cuda) return flash_kernel(query, key, value, problem);

  if (!state.ascend_causal_mask) {
    const Shape square{kAscendMaskSide, kAscendMaskSide};
    const Tensor triangle = empty_like("triu", empty("ones", square, DType::fp32));
    state.ascend_causal_mask = to(triangle, DType::boolean);
  }
  return ascend_kernel(query, key, value, state.ascend_causal_mask, problem,
                       dropout_rate > 0 ? tokens * problem.heads * length : 0);
}

Tensor repeat_heads(const Tensor& states, Count times) {
  if (times == 1) return states;
  const Count batch = states.size(0);
  const Count heads = states.size(1);
  const Shape grouped{batch, heads, 1, states.size(2), states.size(3)};
  return reshape(expand(reshape(states, grouped), grouped.with(2, times)), states.shape().with(1, heads * times));
}

}  // namespace memplan
