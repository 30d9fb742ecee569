#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model_specs/job/sources.hpp"
#include "support/host.hpp"
#include "trainers/common/program.hpp"

// How Axolotl is started: in a command that the user pastes, and in the script of a plan.
namespace memplan::axolotl {

inline constexpr const char* kModule = "axolotl.cli.train";  // as a command

// `axolotl train`, or the module `axolotl.cli.train` under another launcher.
std::optional<Program> find_cli(std::span<const std::string> words);

// Adds the allocator's settings that Axolotl gives a job whose user has named none.
void set_own_allocator(bool is_own_command, Sources& sources);

// One of the files that `axolotl fetch deepspeed_configs` brings, by its path.
std::optional<Document> stock_deepspeed_file(const std::string& path);

std::vector<OutputFile> files_of(Sources sources, const std::string& folder, const Host& host);

}  // namespace memplan::axolotl
