#pragma once

#include <string>
#include <utility>
#include <vector>

#include "model_specs/hardware/cluster.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

// The job's variables, which come from --env and from a pasted command.

namespace memplan {

// `NAME=VALUE`, in its two parts. `form` says in the error what was expected.
std::pair<std::string, std::string> split_assignment(const std::string& text, const char* form);

Environment read_environment(const std::vector<std::string>& assignments);
bool is_enabled(const Environment& environment, const std::string& name, const std::string& fallback = "0");

// Sets the cluster's allocator settings, overheads and margin from the job's environment and its back end.
// `own_variables` are those that the trainer itself looks at.
void apply_environment(const Sources& sources, const std::vector<std::string>& own_variables, Scenario& scenario);

// The one that the allocator's settings come from.
std::string allocator_variable_in(const Environment& environment, const Stack& stack, Platform platform);

}  // namespace memplan
