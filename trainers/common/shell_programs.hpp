#pragma once

#include <optional>
#include <span>
#include <string>

#include "trainers/common/shell_words.hpp"

namespace memplan {

// Whether a command succeeds; empty if only running it could tell.
using Success = std::optional<bool>;

// What `echo`, `expr`, `dirname`, `wc` and the like print, in the forms with which scripts work their settings out.
// Empty for any other command. `input` is its standard input.
std::optional<std::string> printed_by(std::span<const std::string> words, const std::string& input, ShellScope& scope);

// The arguments of `test`. In `[[ … ]]`, what follows `==` or `!=` is a pattern.
Success is_true(std::span<const std::string> words, bool has_patterns, ShellScope& scope);

}  // namespace memplan
