#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model_specs/job/sources.hpp"

namespace memplan {

// The parts of launch.sh that all trainers share.

inline constexpr std::string_view kScriptOpening =
    "#!/bin/sh\n# Run this from the folder that the config's relative paths start in.\n";

// Up to the command. It sets `$here` to the plan's folder, and gives the job the planned devices and variables whatever
// the caller has set. `own_variables` are those that would change what this trainer starts.
std::string script_preamble(const Sources& sources, const std::vector<std::string>& own_variables);

// Starts accelerate with the plan's config. The script and its arguments follow.
std::string accelerate_command(const Cluster& cluster);

}  // namespace memplan
