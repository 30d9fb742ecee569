#pragma once

#include "model_specs/families/blocks.hpp"
#include "model_specs/families/model.hpp"
#include "support/fields.hpp"

// What later Qwen models inherit from Qwen2.

namespace memplan {

// A decoder whose later layers slide under `use_sliding_window`.
ModelSpec read_qwen_decoder(const Fields& config, const AttentionSpec& attention);
void add_qwen_experts(const Fields& config, const char* experts_class, ModelSpec& model);
// Completes a tower whose widths and patch size are known.
VisionSpec read_qwen_tower(const Fields& top, VisionSpec tower, Count usual_depth);

// Qwen2.5-VL's two parts.
ModelSpec qwen2_vl(const Fields& config);
VisionSpec qwen2_5_tower(const Fields& top);

}  // namespace memplan
