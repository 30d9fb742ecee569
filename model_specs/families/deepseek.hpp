#pragma once

#include "model_specs/families/blocks.hpp"
#include "model_specs/families/model.hpp"
#include "support/fields.hpp"

namespace memplan {

// GLM-4.5 has DeepSeek-V3's experts too.
void add_deepseek_experts(const Fields& config, ExpertsSpec::Router router, const char* experts_class,
                          ModelSpec& model);

ExpertsSpec read_deepseek_experts(const Fields& config, ExpertsSpec::Router router);

ModelSpec with_latent_attention(const Fields& config, Rotary::Kind rotary);

}  // namespace memplan
