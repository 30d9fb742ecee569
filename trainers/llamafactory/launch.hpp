#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "trainers/common/transformers_trainer.hpp"

// How LLaMA-Factory is started: in a command that the user pastes, and in the script of a plan.

namespace memplan::llamafactory {

// `llamafactory-cli train`, or one of its commands for a chat.
std::optional<Program> find_cli(std::span<const std::string> words);

std::vector<std::string> packages_for(const Sources& sources);
std::string launch_script(const Sources& sources);

}  // namespace memplan::llamafactory
