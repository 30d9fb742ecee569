#pragma once

#include <map>
#include <string>
#include <vector>

#include "model_specs/job/request.hpp"

namespace memplan {

// A launcher at the start of a command, with its options.
struct LauncherCall {
  Launcher launcher = Launcher::trainers;
  bool passes_local_rank = false;
  std::map<std::string, std::string> options;  // by their whole names, with underscores
  std::vector<std::string> program;            // and its arguments; a module is given as its file
};

// Reads `python`, `torchrun`, `deepspeed` or `accelerate launch`. Any other command is all program.
LauncherCall read_launcher(const std::vector<std::string>& words);

// Gives the request the devices, the nodes and accelerate's config, where the user has not. It takes the variables that
// choose the devices out of the environment. `reads_node_variables` is whether the trainer's own command starts
// torchrun with them.
void count_ranks(const LauncherCall& call, bool reads_node_variables, Environment& environment, Request& request);

}  // namespace memplan
