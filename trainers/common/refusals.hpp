#pragma once

#include "model_specs/hardware/device.hpp"
#include "model_specs/job/job.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

namespace memplan {

// Refuses samples past memplan's limit for the batch size.
void refuse_past_limit(const Sources& sources, const Scenario& scenario);

// Refuses FlashAttention-2 where it cannot run. `key` is the trainer's that asks for it.
void refuse_flash_attention(const Fields& train, const char* key, const Device& device, const Job& job,
                            const ModelSpec& model);

// Refuses what the back end, the device or memplan does not take together, whichever trainer asks for it.
void refuse_for_back_end(const Fields& train, const Scenario& scenario);

// A choice of parameters by name is only as good as memplan's names for them.
void refuse_unknown_names(const Fields& train, const char* key, const Scenario& scenario);

}  // namespace memplan
