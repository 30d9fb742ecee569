#pragma once

#include "simulator/operators/delta_rule.hpp"

namespace memplan {

// The fallback of newer transformers, which solves each chunk's triangular system with one kernel
// (modeling_qwen3_next.py, torch_chunk_gated_delta_rule). The query and key may have fewer heads than the value.
Tensor solved_delta_rule(DeltaRuleInputs inputs);

}  // namespace memplan
