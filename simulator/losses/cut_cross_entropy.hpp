#pragma once

#include "model_specs/job/recipe.hpp"
#include "simulator/models/predictor.hpp"

namespace memplan {

// The head and the next-token loss in one kernel, which works on tiles of the logits and never writes them out.
FusedHead cut_cross_entropy(CutCrossEntropy options);

}  // namespace memplan
