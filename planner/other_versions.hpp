#pragma once

#include "model_specs/job/sources.hpp"
#include "simulator/analysis/report.hpp"

namespace memplan {

// Checks the job, and adds one warning if the job would be safe on another release that its trainer accepts and is not
// on its own, or the other way round.
Report check_across_versions(const Sources& sources);

}  // namespace memplan
