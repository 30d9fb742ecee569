#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model_specs/job/sources.hpp"
#include "support/host.hpp"
#include "trainers/common/program.hpp"

// How `megatron` is started: in a command that the user pastes, and in the script of a plan. It mirrors
// swift/cli/_megatron/main.py.
namespace memplan::swift::megatron {

// A job's command is this, and then `sft` or `pt`.
inline constexpr std::string_view kProgram = "megatron ";

// `megatron sft` and `megatron pt`, or one of their scripts under torchrun.
std::optional<Program> find_cli(std::span<const std::string> words);

std::vector<OutputFile> files_of(const Sources& sources, const std::string& folder, const Host& host);

}  // namespace memplan::swift::megatron
