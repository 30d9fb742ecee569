#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "trainers/common/shell_words.hpp"

namespace memplan {

// The value of `$(( text ))`. It is unknown if an operand is, or if the shell would refuse the text.
std::string evaluate(const std::string& text, ShellScope& scope);

// In decimal, and all of the text.
std::optional<std::int64_t> as_integer(std::string_view text);

}  // namespace memplan
