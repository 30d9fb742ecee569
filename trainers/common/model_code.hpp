#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

namespace memplan {

// The kernel that transformers takes where the trainer names none: config.json's, or else the model's first.
Attention default_attention(const Sources& sources);

// Refuses a checkpoint's own code in place of transformers'. `is_trusted` is whether the trainer lets it run.
void refuse_remote_code(const Fields& train, const Scenario& scenario, bool is_trusted);

}  // namespace memplan
