#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

// Axolotl turns its FSDP keys into the variables that accelerate's launcher would set (utils/trainer.py,
// setup_fsdp_envs). So they are read, and edited, as the launcher's config that says the same.
namespace memplan::axolotl {

int fsdp_version(const Sources& sources);  // 0 without FSDP

// The FSDP keys move from the training config into the launcher's, and back.
Sources with_fsdp_in_launcher(Sources sources);
Sources with_fsdp_in_config(Sources sources);

// Whether the config has keys of FSDP 1 that the release stops at.
bool has_removed_fsdp_keys(const Sources& sources);

// What Axolotl's own set-up of FSDP does otherwise than accelerate's.
void apply_own_fsdp(const Sources& sources, Scenario& scenario);

}  // namespace memplan::axolotl
