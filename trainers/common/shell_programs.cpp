#include "trainers/common/shell_programs.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <vector>

#include "support/text.hpp"
#include "trainers/common/shell_arithmetic.hpp"
#include "trainers/common/shell_text.hpp"

namespace memplan {
namespace {

using Words = std::span<const std::string>;
using Printed = std::optional<std::string>;

constexpr std::int64_t kLongestSequence = 1 << 10;

std::string joined(Words words) { return fmt::format("{}", fmt::join(words, " ")); }

Printed echo(Words words) {
  if (words.empty() || !is_among(words.front(), "-n -e")) return joined(words) + '\n';
  if (words.front() == "-n") return joined(words.subspan(1));
  return joined(words).find('\\') == std::string::npos ? Printed(joined(words.subspan(1)) + '\n') : std::nullopt;
}

// Each operand and each operator is an argument of its own.
Printed expr(Words words, ShellScope& scope) {
  const auto is_read = [](const std::string& word) {
    return as_integer(word) || !is_known(word) || is_among(word, "+ - * / % ( )");
  };
  return std::ranges::all_of(words, is_read) ? Printed(evaluate(joined(words), scope) + '\n') : std::nullopt;
}

Printed seq(Words words) {
  if (words.empty() || words.size() > 3) return std::nullopt;
  const auto first = as_integer(words.size() > 1 ? words.front() : "1");
  const auto step = as_integer(words.size() > 2 ? words[1] : "1");
  const auto last = as_integer(words.back());
  if (!first || !step || !last || *first < 0 || *step < 1 || std::max(*step, *last) > kLongestSequence) {
    return std::nullopt;
  }
  std::string text;
  for (std::int64_t number = *first; number <= *last; number += *step) text += fmt::format("{}\n", number);
  return text;
}

Printed part_of_path(const std::string& program, Words words) {
  if (!words.empty() && words.front() == "--") words = words.subspan(1);
  if (words.empty() || words.size() > 2 || words.front().starts_with('-')) return std::nullopt;
  std::filesystem::path path = words.front();
  if (!path.has_filename()) path = path.parent_path();
  if (program == "dirname") return (path.has_parent_path() ? path.parent_path().string() : ".") + '\n';
  std::string name = path.filename();
  if (words.size() == 2 && name.ends_with(words[1])) name.resize(name.size() - words[1].size());
  return name + '\n';
}

// The ways in which scripts count the devices in a list such as `0,1,2,3`.
Printed filtered(Words words, std::string input, ShellScope& scope) {
  std::string command = joined(words);
  std::erase(command, ' ');
  const auto count = [&](char letter) { return std::ranges::count(input, letter); };
  if (command == "wc-l") return fmt::format("{}\n", count('\n'));
  if (command == "wc-w") {
    std::ranges::replace(input, '\n', ' ');
    return fmt::format("{}\n",
                       std::ranges::count_if(split(input, ' '), [](const auto& word) { return !word.empty(); }));
  }
  if (command == "awk-F,{printNF}" && count('\n') == 1) return fmt::format("{}\n", input == "\n" ? 0 : count(',') + 1);
  if (command == "bc" && input.find_first_not_of("0123456789+-*/() \n") == std::string::npos) {
    return evaluate(input, scope) + '\n';
  }
  if (words.size() != 3 || words[0] != "tr" || words[1].size() != 1 || (words[2].size() != 1 && words[2] != "\\n")) {
    return std::nullopt;
  }
  std::ranges::replace(input, words[1].front(), words[2] == "\\n" ? '\n' : words[2].front());
  return input;
}

Success is_empty(const std::string& text) {
  if (text.empty() || is_from_outside(text)) return true;
  return is_known(text) || text.find_first_of(kUnknownStarts) > 0 ? Success(false) : std::nullopt;
}

Success negated(Success success) { return success ? Success(!*success) : std::nullopt; }

Success compare(Words words, bool has_patterns, ShellScope& scope) {
  static const std::map<std::string, std::string> kSigns = {{"-eq", "=="}, {"-ne", "!="}, {"-lt", "<"},
                                                            {"-le", "<="}, {"-gt", ">"},  {"-ge", ">="}};
  const std::string& sign = words[1];
  if (kSigns.contains(sign) && as_integer(words[0]) && as_integer(words[2])) {
    const std::string result = evaluate(words[0] + kSigns.at(sign) + words[2], scope);
    return is_known(result) ? Success(result == "1") : std::nullopt;
  }
  if (!is_among(sign, "= == !=")) return std::nullopt;
  Success is_equal;
  if (words[2].empty()) {
    is_equal = is_empty(words[0]);
  } else if (is_known(words[0] + words[2])) {
    is_equal = has_patterns ? matches(words[0], words[2]) : words[0] == words[2];
  }
  return sign == "!=" ? negated(is_equal) : is_equal;
}

}  // namespace

std::optional<std::string> printed_by(std::span<const std::string> words, const std::string& input, ShellScope& scope) {
  const std::string& program = words.front();
  const Words arguments = words.subspan(1);
  if (program == "echo") return echo(arguments);
  if (program == "expr") return expr(arguments, scope);
  if (program == "tee" || (program == "cat" && arguments.empty())) return input;
  if (!is_among(program, "seq dirname basename wc awk bc tr")) return std::nullopt;
  const bool is_filter = is_among(program, "wc awk bc tr");
  if (const std::string cause = first_unknown(joined(arguments) + (is_filter ? input : "")); !cause.empty()) {
    return unknown(cause);
  }
  if (is_filter) return filtered(words, input, scope);
  return program == "seq" ? seq(arguments) : part_of_path(program, arguments);
}

Success is_true(std::span<const std::string> words, bool has_patterns, ShellScope& scope) {
  if (words.size() > kLongestSequence || std::ranges::count(words, "(") > 0) return std::nullopt;
  for (const bool is_either : {true, false}) {
    const auto sign = std::ranges::find(words, has_patterns ? is_either ? "||" : "&&" : is_either ? "-o" : "-a");
    if (sign == words.end() || sign == words.begin()) continue;
    const Success left = is_true({words.begin(), sign}, has_patterns, scope);
    const Success right = is_true({sign + 1, words.end()}, has_patterns, scope);
    if (left == is_either || right == is_either) return is_either;
    return left && right ? Success(!is_either) : std::nullopt;
  }
  if (words.size() > 1 && words.front() == "!") return negated(is_true(words.subspan(1), has_patterns, scope));
  if (words.size() == 3) return compare(words, has_patterns, scope);
  if (words.size() == 2 && words.front() == "-z") return is_empty(words.back());
  if (words.size() == 1 || (words.size() == 2 && words.front() == "-n")) return negated(is_empty(words.back()));
  return words.empty() ? Success(false) : std::nullopt;
}

}  // namespace memplan
