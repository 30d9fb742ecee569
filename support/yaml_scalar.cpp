#include "support/yaml_scalar.hpp"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "support/text.hpp"
#include "support/units.hpp"

namespace memplan {
namespace {

// In lower case, in upper case, or capitalized.
bool is_spelled(const std::string& text, std::initializer_list<std::string_view> words) {
  const std::string lower = lowercase(text);
  if (std::ranges::count(words, lower) == 0) return false;
  return text.substr(1) == lower.substr(1) || std::ranges::none_of(text, [](char letter) { return letter >= 'a'; });
}

std::optional<Count> in_base(std::string_view digits, int base) {
  Count number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
  if (error != std::errc() || end != digits.data() + digits.size() || number < 0) return std::nullopt;
  return number;
}

std::optional<Count> whole_number(const std::string& digits) {
  if (digits.starts_with("0x")) return in_base(digits.substr(2), 16);
  if (digits.starts_with("0b")) return in_base(digits.substr(2), 2);
  return in_base(digits, digits.starts_with('0') ? 8 : 10);
}

}  // namespace

Json typed_scalar(const std::string& text) {
  if (is_spelled(text, {"true", "yes", "on"})) return true;
  if (is_spelled(text, {"false", "no", "off"})) return false;
  const bool is_negative = text.starts_with('-');
  std::string digits = text.substr(is_negative || text.starts_with('+') ? 1 : 0);
  if (digits.find_first_of("0123456789.") != 0) return text;
  std::erase(digits, '_');
  if (const std::optional<Count> whole = whole_number(digits)) return is_negative ? -*whole : *whole;
  const std::optional<double> number = parse_number(digits);
  const bool is_float = digits.find_first_of(".eE") != std::string::npos || !digits.starts_with('0');
  if (!number || !is_float) return text;
  return is_negative ? -*number : *number;
}

}  // namespace memplan
