#pragma once

#include <string>
#include <vector>

#include "model_specs/hardware/cluster.hpp"

namespace memplan {

// The one command of a shell line that starts a job, with what the commands before it have set up.
struct ShellCommand {
  std::vector<std::string> words;  // A variable that the line does not set stays as it was written.
  Environment environment;
  std::vector<std::string> unknown_variables;  // that are exported, with values that only the user's shell knows
  std::string folder;
};

// Reads a line as a POSIX shell does, and runs nothing. One argument is the line's text. Several are words that a shell
// has already split, among which only the operators are still read. `home` stands for `~`.
ShellCommand read_shell_line(const std::vector<std::string>& arguments, const std::string& home);

std::string shell_quoted(const std::string& text);

}  // namespace memplan
