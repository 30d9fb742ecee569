#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

// How TRL's scripts and trainers load the model and its reference.
namespace memplan::trl {

inline constexpr const char* kWeights = "weights";  // among the other documents

// The arguments that `from_pretrained` gets, by the config's names: the dtype, the attention and the quantization.
Document loading_arguments(const Sources& sources);

// Gives the scenario both models as they are loaded, and the recipe their casts. The job has to have its back end.
void load_models(const Sources& sources, Scenario& scenario);

}  // namespace memplan::trl
