#pragma once

#include <span>
#include <string>
#include <vector>

#include "model_specs/hardware/cluster.hpp"
#include "support/host.hpp"

namespace memplan {

bool has_script_ending(const std::string& path);

// By its name, or else by its first line.
bool is_shell_script(const std::string& path, const Host& host);

std::string read_script(const std::string& path, const Host& host);

// Whether `source` of this file only makes programs and libraries available, as a virtual environment's does.
bool sets_up_tools(const std::string& path);

// Those that sbatch would set from the script's `#SBATCH` lines.
Environment slurm_variables(const std::string& script);

// By `cp`, `sed -i` and the like.
std::vector<std::string> files_written_by(std::span<const std::string> words);

}  // namespace memplan
