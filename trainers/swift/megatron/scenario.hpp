#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::swift::megatron {

// What the documents mean to `megatron sft` and `megatron pt`.
Scenario read_scenario(Sources sources);

}  // namespace memplan::swift::megatron
