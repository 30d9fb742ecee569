#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "model_specs/job/request.hpp"
#include "support/host.hpp"

namespace memplan {

// Where a trainer's own program stands in a command, and how it reads the rest.
struct Program {
  std::size_t arguments = 0;              // the index of the first word that it gets
  std::string command;                    // what it is told to run
  std::string config_flag;                // that names its config, unless that is its first argument
  bool is_launcher = false;               // It starts the ranks itself.
  bool reads_node_variables = false;      // It then takes NNODES and NPROC_PER_NODE.
  bool takes_flags_after_config = false;  // Its first argument may be a config, and no `key=value` may follow that.

  // Its parser, if that is not transformers' HfArgumentParser. It names the config with `take_config`, and adds each
  // setting to `Request::pasted_overrides`, with the value in YAML or JSON.
  std::function<void(std::span<const std::string> arguments, Request&)> read_arguments;

  // The launcher that it starts, without the script: `torchrun --nproc_per_node 4`, say, or `python`. It is asked once
  // the arguments are read, and may add to the variables. One whose value only a shell knows holds `$NAME`.
  std::function<std::vector<std::string>(const Request&, Environment&, const Host&)> launcher;
};

// `path` is as the command has it.
void take_config(const std::string& path, Request& request);

}  // namespace memplan
