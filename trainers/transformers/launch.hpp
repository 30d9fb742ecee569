#pragma once

#include <string>
#include <vector>

#include "model_specs/job/sources.hpp"
#include "support/host.hpp"

namespace memplan::own_script {

// The user's script; empty if neither the command nor the key `script` names it.
std::string script_of(const Sources& sources);

std::vector<OutputFile> files_of(Sources sources, const std::string& folder, const Host& host);

}  // namespace memplan::own_script
