#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model_specs/job/sources.hpp"
#include "support/host.hpp"
#include "trainers/common/keys.hpp"
#include "trainers/common/program.hpp"

// How ms-swift is started: in a command that the user pastes, and in the script of a plan. It mirrors cli/main.py.
namespace memplan::swift {

// The launcher that `swift` and `megatron` start, by NPROC_PER_NODE and NNODES.
std::vector<std::string> started_launcher(const Request& request, Environment& environment, const Host& host);

// `swift sft`, `swift pt` and `swift rlhf`, or one of their scripts under another launcher.
std::optional<Program> find_cli(std::span<const std::string> words);

// The lines of launch.sh that have ms-swift start the plan's ranks, each on one device.
std::string choice_of_ranks(const Sources& sources);

// The config as the flags of a command, one on each line, under the names that the stack takes.
std::string as_flags(const Document& train, const KeyTable& keys, const Stack& stack);

std::vector<OutputFile> files_of(const Sources& sources, const std::string& folder, const Host& host);

}  // namespace memplan::swift
