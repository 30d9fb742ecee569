#pragma once

#include "simulator/analysis/report.hpp"

namespace memplan {

// Adds a warning for each known way in which the job can fail although it fits, and lowers the verdict where it is
// known to. docs/warnings.md has the sources.
void warn_of_hazards(Report& report);

}  // namespace memplan
