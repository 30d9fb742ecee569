#pragma once

#include "model_specs/job/megatron.hpp"
#include "model_specs/job/sources.hpp"
#include "trainers/common/megatron.hpp"

namespace memplan::swift::megatron {

// These variables choose between Megatron-Core's linear attention and that of transformers.
inline constexpr const char* kOwnLinearAttention = "USE_MCORE_GDN";
inline constexpr const char* kOwnLinearAttentionOf40 = "SWIFT_USE_MCORE_GDN";

// Nothing is checked against the model or the ranks.
ParallelLayout read_layout(const MegatronKeys& keys, const Sources& sources);

// The ranks that share one batch. It answers even for a layout that does not divide.
Count ranks_per_model(const Fields& train);

}  // namespace memplan::swift::megatron
