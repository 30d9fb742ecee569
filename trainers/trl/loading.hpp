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

// The key that names the dtype into which 4-bit weights are packed.
const char* storage_key(const Sources& sources);

}  // namespace memplan::trl
