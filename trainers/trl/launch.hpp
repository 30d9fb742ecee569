#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/document.hpp"
#include "support/host.hpp"
#include "trainers/common/transformers_trainer.hpp"

// How TRL is started: in a command that the user pastes, and in the script of a plan. It mirrors trl/cli.py, main.
namespace memplan::trl {

// `trl` with its command, or one of its scripts under another launcher. The command of a script ends in `.py`.
std::optional<Program> find_cli(std::span<const std::string> words);

// Moves the keys that `trl` hands to its launcher into the request, where that does not already say. Returns one of
// them, or nothing.
std::string take_launcher_keys(Document& train, Request& request);

// One of the configs that `--accelerate_config` knows by name.
std::optional<Document> stock_accelerate(const std::string& name);

std::vector<OutputFile> files_of(Sources sources, const std::string& folder, const Host& host);

}  // namespace memplan::trl
