#pragma once

#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"
#include "support/host.hpp"

namespace memplan::llamafactory {

// `Trainer::made_starter`.
Sources starter_for(Sources sources, TuningMethod method, const Host& host);

}  // namespace memplan::llamafactory
