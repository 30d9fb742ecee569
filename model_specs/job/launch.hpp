#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "model_specs/hardware/cluster.hpp"

namespace memplan {

// What starts the job's processes. `trainers` is the trainer's own command, which is assumed where none is pasted.
enum class Launcher { trainers, python, torchrun, deepspeed, accelerate };

// What a pasted command says beside the job's settings.
struct Launch {
  Launcher launcher = Launcher::trainers;
  bool is_pasted = false;                // The command names a program.
  bool passes_local_rank = false;        // as the program's first argument
  bool has_config = false;               // as its first argument
  bool has_overrides = false;            // after that
  bool has_spaces = false;               // within an argument, or an empty one
  bool names_processes = false;          // among the flags of accelerate
  std::string script;                    // if it is no trainer's own
  std::string folder;                    // that the command changes to
  std::optional<Count> visible_devices;  // on each node
  Environment placement;                 // the variables that choose the devices, and those that name the first node
  std::vector<std::string> unknown_variables;  // that are set from others, which only the user's shell knows
  std::vector<std::string> shell_scripts;      // that the command was read from
  std::vector<std::string> assumptions;        // that reading those took, as sentences
  // The files that the shell writes before the job, by absolute path. Only running it could tell those without text.
  std::map<std::string, std::optional<std::string>> written;
};

}  // namespace memplan
