#include "trainers/common/shell_arithmetic.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <vector>

#include "support/text.hpp"
#include "trainers/common/shell_syntax.hpp"
#include "trainers/common/shell_text.hpp"

namespace memplan {
namespace {

// No setting is this large, so a result past it is left unknown, and nothing overflows.
constexpr double kLargest = 1e15;
constexpr std::size_t kLongestText = 1 << 10;

struct Operator {
  std::string_view sign;
  int precedence;
  double (*apply)(double, double);
};

// A sign comes before those that it starts with.
constexpr std::array<Operator, 16> kOperators = {{
    {"**", 8, [](double a, double b) { return b < 0 ? NAN : std::pow(a, b); }},
    {"*", 7, [](double a, double b) { return a * b; }},
    {"/", 7, [](double a, double b) { return std::trunc(a / b); }},
    {"%", 7, [](double a, double b) { return std::fmod(a, b); }},
    {"+", 6, [](double a, double b) { return a + b; }},
    {"-", 6, [](double a, double b) { return a - b; }},
    {"<<", 5, [](double a, double b) { return b < 0 ? NAN : a * std::exp2(b); }},
    {">>", 5, [](double a, double b) { return b < 0 ? NAN : std::floor(a / std::exp2(b)); }},
    {"<=", 4, [](double a, double b) -> double { return a <= b ? 1 : 0; }},
    {">=", 4, [](double a, double b) -> double { return a >= b ? 1 : 0; }},
    {"<", 4, [](double a, double b) -> double { return a < b ? 1 : 0; }},
    {">", 4, [](double a, double b) -> double { return a > b ? 1 : 0; }},
    {"==", 3, [](double a, double b) -> double { return a == b ? 1 : 0; }},
    {"!=", 3, [](double a, double b) -> double { return a != b ? 1 : 0; }},
    {"&&", 2, [](double a, double b) -> double { return a != 0 && b != 0 ? 1 : 0; }},
    {"||", 1, [](double a, double b) -> double { return a != 0 || b != 0 ? 1 : 0; }},
}};

// An expression that assigns nothing.
class Expression {
 public:
  Expression(std::string_view text, ShellScope& scope) : text_(text), scope_(scope) {}

  std::string value() {
    const std::string written = fmt::format("$(({}))", text_);
    if (!is_known(text_)) return unknown(first_unknown(text_));
    if (text_.size() > kLongestText) return unknown(written);
    const double result = choice();
    if (!cause_.empty()) return unknown(cause_);
    return is_sound_ && trimmed(text_).empty() ? std::to_string(static_cast<std::int64_t>(result)) : unknown(written);
  }

 private:
  bool take(std::string_view sign) {
    text_ = trimmed(text_);
    if (!text_.starts_with(sign)) return false;
    text_.remove_prefix(sign.size());
    return true;
  }

  double checked(double number) {
    is_sound_ &= std::abs(number) < kLargest;
    return is_sound_ ? number : 0;
  }

  double choice() {
    const double condition = binary(1);
    if (!take("?")) return condition;
    const double first = choice();
    is_sound_ &= take(":");
    const double second = choice();
    return condition != 0 ? first : second;
  }

  double binary(int least) {
    double left = operand();
    while (true) {
      text_ = trimmed(text_);
      const auto* next =
          std::ranges::find_if(kOperators, [&](const Operator& one) { return text_.starts_with(one.sign); });
      if (next == kOperators.end() || next->precedence < least) return left;
      take(next->sign);
      left = checked(next->apply(left, binary(next->precedence + (next->sign == "**" ? 0 : 1))));
    }
  }

  double operand() {
    if (take("++") || take("--")) return checked(NAN);
    if (take("-")) return -operand();
    if (take("+")) return operand();
    if (take("!")) return operand() == 0 ? 1 : 0;
    if (take("(")) {
      const double within = choice();
      is_sound_ &= take(")");
      return within;
    }
    const std::size_t length = name_length(text_);
    std::string word(text_.substr(0, length > 0 ? length : text_.find_first_not_of("0123456789")));
    text_.remove_prefix(word.size());
    if (length > 0) {
      const std::vector<std::string> values = scope_.values_of(word);
      word = values.empty() || values.front().empty() ? "0" : values.front();
      if (cause_.empty()) cause_ = first_unknown(word);
    }
    // A number that starts with 0 is octal.
    const std::optional<std::int64_t> number = as_integer(word);
    return checked(number && (*number < 8 || !word.starts_with('0')) ? static_cast<double>(*number) : NAN);
  }

  std::string_view text_;
  ShellScope& scope_;
  bool is_sound_ = true;
  std::string cause_;
};

}  // namespace

std::string evaluate(const std::string& text, ShellScope& scope) {
  std::string_view rest = trimmed(text);
  const bool steps_first = rest.starts_with("++") || rest.starts_with("--");
  const std::string name(rest.substr(steps_first ? 2 : 0, name_length(rest.substr(steps_first ? 2 : 0))));
  rest = steps_first && rest.size() == name.size() + 2 ? rest.substr(0, 2) : trimmed(rest.substr(name.size()));
  const auto value_of = [&](const std::string& expression) { return Expression(expression, scope).value(); };
  const auto assigned = [&](const std::string& expression) {
    const std::string value = value_of(expression);
    scope.assign(name, value);
    return value;
  };
  if (name.empty()) return value_of(text);
  if (rest == "++" || rest == "--") {
    const std::string before = value_of(name);
    const std::string after = assigned(fmt::format("{} {} 1", name, rest.front()));
    return steps_first ? after : before;
  }
  if (rest.starts_with('=') && !rest.starts_with("==")) return assigned(std::string(rest.substr(1)));
  if (rest.find_first_of("+-*/%") == 0 && rest.find('=') == 1) {
    return assigned(fmt::format("{} {} ({})", name, rest.front(), rest.substr(2)));
  }
  return value_of(text);
}

std::optional<std::int64_t> as_integer(std::string_view text) {
  text = trimmed(text);
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

}  // namespace memplan
