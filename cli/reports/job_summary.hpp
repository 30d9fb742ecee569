#pragma once

#include <string>
#include <vector>

#include "model_specs/job/scenario.hpp"

namespace memplan {

// What was simulated, in the words of the JSON report.
const char* objective_of(const Job& job);
const char* tuning_of(const Scenario& scenario);
const char* back_end_of(const Scenario& scenario);

// The keys that took a default, and the model's, if it is known only by its name.
std::vector<std::string> assumed_keys(const Scenario& scenario);

// The line that opens every report. A comparison that looks for the fewest devices has no number of ranks.
std::string job_as_text(const Scenario& scenario, bool has_ranks = true);

std::string warnings_as_text(const Scenario& scenario);

}  // namespace memplan
