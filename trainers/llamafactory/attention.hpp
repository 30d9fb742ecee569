#pragma once

#include "model_specs/job/sources.hpp"

namespace memplan::llamafactory {

// The kernel that the job gets, which need not be the one that `flash_attn` asks for.
Attention read_attention(const Sources& sources);

// Whether the model runs under FlashAttention-2 only with flash-linear-attention.
bool needs_linear_attention_kernels(const Sources& sources);

}  // namespace memplan::llamafactory
