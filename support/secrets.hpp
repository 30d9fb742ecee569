#pragma once

#include <string>
#include <string_view>

namespace memplan {

// Whether a key or a variable of this name, with this value, is a credential.
bool is_secret(std::string_view name, std::string_view value = "");

// The value as a report may show it.
std::string shown_value(std::string_view name, const std::string& value);

// Whether a config or a script sets one anywhere, in a comment too.
bool holds_secret(std::string_view text);

}  // namespace memplan
