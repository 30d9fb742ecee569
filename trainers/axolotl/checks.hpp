#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::axolotl {

inline constexpr const char* kRemovedFsdp = "fsdp1_removed";
inline constexpr const char* kKernelsFail = "lora_kernels_unsupported";

// Refuses a plugin, a class of model or a value that is not modelled.
void refuse_inputs(const Sources& sources);

// Refuses settings that are modelled one by one, and that Axolotl, or memplan, does not take together.
void refuse_combinations(const Sources& sources, const Scenario& scenario);

void add_own_hazards(const Sources& sources, Scenario& scenario);

}  // namespace memplan::axolotl
