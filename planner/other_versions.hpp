#pragma once

#include "model_specs/job/sources.hpp"
#include "simulator/analysis/report.hpp"

namespace memplan {

// Adds one warning if the job would be safe on another release that its trainer accepts and is not on its own, or the
// other way round.
void compare_versions(const Sources& sources, Report& report);

}  // namespace memplan
