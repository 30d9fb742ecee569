#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model_specs/job/scenario.hpp"
#include "support/fields.hpp"

namespace memplan::llamafactory {

// The optimizers, losses and other methods that LLaMA-Factory has a switch for.

// Adds them to a scenario whose model, job and recipe are read.
void apply_methods(const Fields& train, Scenario& scenario);

// What they need installed.
std::vector<std::string> packages_of_methods(const Fields& train);

inline constexpr const char* kOptimizerHazard = "optimizer_not_offered";

}  // namespace memplan::llamafactory
