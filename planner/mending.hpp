#pragma once

#include <optional>
#include <vector>

#include "model_specs/job/sources.hpp"
#include "planner/pins.hpp"

namespace memplan {

// With the trainer's edits for its hazards, as far as the pins allow. Empty if the job does not run, or would still
// crash.
std::optional<Sources> mended(const Sources& sources, const Pins& pins);

// The job on other versions, if it crashes on its own and no edit mends that.
std::optional<Sources> on_working_versions(const Sources& sources, const Pins& pins);

// The job on each other version that admits leaner settings than its own.
std::vector<Sources> on_leaner_versions(const Sources& sources, const Pins& pins);

}  // namespace memplan
