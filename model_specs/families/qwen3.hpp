#pragma once

#include "model_specs/families/blocks.hpp"
#include "model_specs/families/towers.hpp"
#include "support/fields.hpp"

namespace memplan {

// Qwen3.5 has this tower too.
VisionSpec read_qwen3_tower(const Fields& top);

}  // namespace memplan
