#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::trl {

// What the documents mean to TRL.
Scenario read_scenario(const Sources& sources);

}  // namespace memplan::trl
