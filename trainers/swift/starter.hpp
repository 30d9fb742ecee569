#pragma once

#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::swift {

// Completes documents that name a model, so that they train it on a small public dataset.
Sources starter_for(Sources sources, TuningMethod method);

}  // namespace memplan::swift
