#pragma once

#include "model_specs/hardware/device.hpp"
#include "simulator/tensors/tensor.hpp"

namespace memplan {

constexpr Count kFlashLargestHead = 256;
constexpr Count kEfficientMaskAlignment = 8;

enum class SdpaKernel { flash, efficient, math, ascend_fused };

struct SdpaCase {
  DType dtype = DType::bf16;
  Count head_dim = 0;
  bool has_mask = false;
  bool has_float_mask = false;
  bool has_fewer_kv_heads = false;
  bool has_narrower_values = false;
  bool rules_out_efficient = false;
  bool drops_out = false;
};

SdpaKernel choose_sdpa_kernel(const Device& device, const SdpaCase& call);

// torch's scaled_dot_product_attention over [batch, heads, length, head_dim]; causal where there is no mask.
// `lacks_batch` says that the real call has no batch dimension, which the fused kernels need.
Tensor sdpa(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask, double dropout_rate,
            bool lacks_batch = false);

// FlashAttention-2, or Ascend's fused attention, over [batch, length, heads, head_dim], or over [tokens, heads,
// head_dim] for `sequences` samples laid end to end.
Tensor flash_attention(const Tensor& query, const Tensor& key, const Tensor& value, Count sequences,
                       double dropout_rate, Count window = 0);

// [batch, kv_heads, length, head_dim], with each head copied `times` times.
Tensor repeat_heads(const Tensor& states, Count times);

}  // namespace memplan
