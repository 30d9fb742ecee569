#pragma once

#include <string>
#include <string_view>

namespace memplan {

// A value may have parts that only running the shell could tell. Each such part stays in the text as it was written,
// between two control characters, so that it survives being joined, split into words and evaluated again.

inline constexpr char kUnknownStart = '\1';
inline constexpr char kOutsideStart = '\2';  // a variable that the text never sets, and that the user's shell may
inline constexpr char kUnknownEnd = '\3';
inline constexpr std::string_view kUnknownStarts = "\1\2";

inline bool is_known(std::string_view text) { return text.find(kUnknownEnd) == std::string_view::npos; }

inline std::string as_written(std::string text) {
  std::erase_if(text, [](char letter) { return letter >= kUnknownStart && letter <= kUnknownEnd; });
  return text;
}

inline std::string unknown(const std::string& written, char start = kUnknownStart) {
  return start + as_written(written) + kUnknownEnd;
}

// The first unknown part, with its marks; empty if there is none.
inline std::string first_unknown(std::string_view text) {
  const std::size_t start = text.find_first_of(kUnknownStarts);
  if (start == std::string_view::npos) return "";
  return std::string(text.substr(start, text.find(kUnknownEnd, start) + 1 - start));
}

// Where a script asks whether such a variable is set, as `${NAME:-default}` does, it is not.
inline bool is_from_outside(std::string_view text) {
  return text.starts_with(kOutsideStart) && first_unknown(text).size() == text.size();
}

// `words` has spaces between them.
inline bool is_among(std::string_view word, std::string_view words) {
  return word.find(' ') == std::string_view::npos &&
         (' ' + std::string(words) + ' ').find(' ' + std::string(word) + ' ') != std::string::npos;
}

}  // namespace memplan
