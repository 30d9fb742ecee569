#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace memplan {

std::string lowercase(std::string_view text);
std::string_view trimmed(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);  // each piece trimmed, empty ones kept
std::optional<double> parse_number(std::string_view text);              // finite, and all of the text

// Lower-case letters and digits alone, so that `RTX 4090` and `rtx-4090` compare equal.
std::string squeezed(std::string_view text);

std::size_t edit_distance(std::string_view a, std::string_view b);

// The candidate that is the fewest edits away.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace memplan
