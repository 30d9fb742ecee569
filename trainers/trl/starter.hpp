#pragma once

#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::trl {

// Completes a config that names a model, so that it trains on the dataset of TRL's quick start.
Sources starter_for(Sources sources, TuningMethod method);

}  // namespace memplan::trl
