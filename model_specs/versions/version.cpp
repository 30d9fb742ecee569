#include "model_specs/versions/version.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace memplan {

bool is_version(const std::string& text) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '+' || letter == '-' || letter == '_';
  };
  return text.find_first_of("0123456789") == 0 && std::ranges::all_of(text, is_allowed);
}

Version parse_version(const std::string& text) {
  Version version{};
  std::size_t start = 0;
  for (int& number : version) {
    std::from_chars(text.data() + start, text.data() + text.size(), number);
    start = text.find('.', start) + 1;
    if (start == 0) break;
  }
  return version;
}

}  // namespace memplan
