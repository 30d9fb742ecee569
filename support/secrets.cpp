#include "support/secrets.hpp"

#include <algorithm>
#include <array>
#include <cctype>

#include "support/text.hpp"

namespace memplan {
namespace {

// As in `http://user:password@proxy`.
bool has_login(std::string_view text) {
  for (std::size_t at = text.find("://"); at != std::string_view::npos; at = text.find("://", at + 1)) {
    const std::size_t end = text.find_first_of("@/ \n", at + 3);
    if (end != std::string_view::npos && text[end] == '@') return true;
  }
  return false;
}

}  // namespace

bool is_secret(std::string_view name, std::string_view value) {
  constexpr std::array kAnywhere = {"secret", "passw", "credential", "webhook", "apikey"};
  constexpr std::array kOfVocabulary = {"padtoken", "eostoken", "bostoken", "pertoken"};
  const std::string word = squeezed(name);
  const bool is_token = word.ends_with("token") &&
                        std::ranges::none_of(kOfVocabulary, [&](const char* end) { return word.ends_with(end); });
  return is_token || lowercase(name).ends_with("_key") || word.find("accesskey") != std::string::npos ||
         std::ranges::any_of(kAnywhere, [&](const char* part) { return word.find(part) != std::string::npos; }) ||
         has_login(value);
}

std::string shown_value(std::string_view name, const std::string& value) {
  return is_secret(name, value) || holds_secret(value) ? "(hidden)" : value;
}

bool holds_secret(std::string_view text) {
  std::string name;
  for (const char letter : text) {
    if ((letter == ':' || letter == '=') && is_secret(name)) return true;
    if (std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_') {
      name += letter;
    } else if (letter != '"' && letter != '\'') {
      name.clear();
    }
  }
  return has_login(text);
}

}  // namespace memplan
