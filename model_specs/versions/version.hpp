#pragma once

#include <array>
#include <string>

namespace memplan {

using Version = std::array<int, 3>;

inline constexpr Version kNever = {1000};

// The numbers at the front: `2.7.0+cu128` and `2.7.0.dev0` are both 2.7.0.
Version parse_version(const std::string& text);

// It starts with a digit, and has only the characters that PEP 440 allows.
bool is_version(const std::string& text);

}  // namespace memplan
