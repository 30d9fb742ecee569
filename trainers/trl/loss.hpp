#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::trl {

// The loss of the job's command, with the settings that change it.
Loss read_loss(const Sources& sources, const Job& job);

}  // namespace memplan::trl
