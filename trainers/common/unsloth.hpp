#pragma once

#include <string>

#include "model_specs/job/scenario.hpp"
#include "support/fields.hpp"

namespace memplan {

// Turns a LoRA job into what Unsloth makes of it. It is read from Unsloth's source, and not traced. `key` is the
// setting that asks for it, and `asks_for_4_bits` what the trainer passes as `load_in_4bit`.
void apply_unsloth(const Fields& train, const char* key, bool asks_for_4_bits, Scenario& scenario);

}  // namespace memplan
