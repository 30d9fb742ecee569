#include "simulator/strategies/name_pattern.hpp"

namespace memplan {
namespace {

constexpr std::size_t kLongestPattern = 1000;

// libstdc++ would otherwise backtrack without end over a pattern such as `(.*)*x`. libc++ gives up by itself.
#ifdef __GLIBCXX__
constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto kSyntax = std::regex::ECMAScript;
#endif

}  // namespace

NamePattern::NamePattern(const std::string& text, Setting setting) {
  if (text.size() > kLongestPattern) throw SettingError(setting, "past the limit of 1,000 characters");
  try {
    expression_.assign(text, kSyntax);
  } catch (const std::regex_error&) {
    throw SettingError(setting, text + ": not a regular expression that memplan reads; list the names instead");
  }
}

}  // namespace memplan
