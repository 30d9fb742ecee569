#include "trainers/common/shell_syntax.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "support/text.hpp"
#include "trainers/common/shell_text.hpp"

namespace memplan {
namespace {

using Kind = ShellNode::Kind;

constexpr int kDeepestNesting = 64;
constexpr std::string_view kWordEnds = " \t\r\n;&|<>()";

class Parser {
 public:
  explicit Parser(std::string_view text, std::size_t at = 0) : text_(text), at_(at) {}

  ShellNode whole() {
    ShellNode node = sequence();
    if (!is_done()) fail_here();
    return node;
  }

  std::size_t skip_part() {
    const char letter = text_[at_];
    if (letter == '\\') {
      at_ = std::min(at_ + 2, text_.size());
    } else if (letter == '\'') {
      skip_to('\'', "a quote", "");
    } else if (letter == '"') {
      skip_to('"', "a quote", "\\$`\1\2");
    } else if (letter == '`') {
      skip_to('`', "a backquote", "\\");
    } else if (kUnknownStarts.find(letter) != std::string_view::npos) {
      skip_to(kUnknownEnd, "a value", "");
    } else if (letter == '$') {
      skip_expansion();
    } else {
      ++at_;
    }
    return at_;
  }

  std::vector<std::string> words_over_lines() {
    std::vector<std::string> words;
    while (skip_lines(), at_word()) words.push_back(word());
    return words;
  }

 private:
  bool is_done() const { return at_ >= text_.size(); }
  bool at(std::string_view start) const { return text_.substr(at_).starts_with(start); }
  bool at_word() const { return !is_done() && kWordEnds.find(text_[at_]) == std::string_view::npos; }
  std::string_view next_word() const { return text_.substr(at_, text_.find_first_of(kWordEnds, at_) - at_); }

  std::size_t line() {
    for (; counted_ < at_; ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  [[noreturn]] void fail(const std::string& cause) { throw ShellError{cause, line()}; }
  [[noreturn]] void fail_here() {
    if (is_done() || at("\n")) {
      fail("the line ends where a word must follow; is a placeholder such as `<path>` left in it?");
    }
    if (at("(") || at(")")) fail(fmt::format("`{}` is not read; put a value that has one in quotes", text_[at_]));
    fail(fmt::format("`{:.20}` is out of place", at_word() ? next_word() : trimmed(text_.substr(at_, 1))));
  }

  void descend() {
    if (++depth_ > kDeepestNesting) fail("it is nested too deeply");
  }

  bool take(std::string_view sign) {
    skip_blanks();
    if (!at(sign) || (kWordEnds.find(sign.front()) == std::string_view::npos && next_word() != sign)) return false;
    at_ += sign.size();
    return true;
  }

  void expect(std::string_view sign) {
    skip_lines();
    if (!take(sign)) fail(fmt::format("`{}` is missing", sign));
  }

  void skip_blanks() {
    while (at(" ") || at("\t") || at("\r") || at("\\\n") || text_.substr(at_) == "\\") {
      at_ += at("\\\n") ? 2 : 1;
    }
    if (at("#")) at_ = std::min(text_.size(), text_.find('\n', at_));
  }

  void skip_lines() {
    while (take("\n")) {
      for (const Redirection& redirection : std::exchange(documents_, {})) read_document(redirection);
    }
  }

  void read_document(const Redirection& redirection) {
    std::string last = redirection.target;
    std::erase_if(last, [](char letter) { return letter == '"' || letter == '\'' || letter == '\\'; });
    while (!is_done()) {
      while (redirection.sign == "<<-" && at("\t")) ++at_;
      std::string_view row = text_.substr(at_, text_.find('\n', at_) - at_);
      at_ = std::min(text_.size(), at_ + row.size() + 1);
      if (row.ends_with('\r')) row.remove_suffix(1);
      if (row == last) return;
      *redirection.document += std::string(row) + '\n';
    }
  }

  // `parts` are the letters that start something within.
  void skip_to(char last, const char* opening, std::string_view parts) {
    descend();
    const std::size_t first_line = line();
    for (++at_; !at({&last, 1});) {
      if (is_done()) throw ShellError{fmt::format("{} is opened and never closed", opening), first_line};
      if (last == ')' && at("(")) {
        skip_to(last, opening, parts);
      } else {
        at_ = parts.find(text_[at_]) != std::string_view::npos ? skip_part() : at_ + 1;
      }
    }
    ++at_;
    --depth_;
  }

  void skip_expansion() {
    ++at_;
    if (at("{")) return skip_to('}', "`${`", "\\$`\"'\1\2");
    if (at("[")) return skip_to(']', "`$[`", "$`");
    if (at("((")) return skip_to(')', "`$((`", "$`");
    if (take_substitution()) return;
    const bool is_special = !is_done() && std::string_view("0123456789@*#?$!").find(text_[at_]) != std::string::npos;
    at_ += is_special ? 1 : name_length(text_.substr(at_));
  }

  bool take_substitution() {
    if (!at("(")) return false;
    ++at_;
    sequence();
    if (!take(")")) fail("`$(` is never closed");
    return true;
  }

  std::string word() {
    skip_blanks();
    const std::size_t start = at_;
    const std::size_t after = text_.find_first_not_of(" \t\r", at_ + 1);
    if (at("\\") && after > at_ + 1 && after != std::string::npos && (text_[after] == '\n' || text_[after] == '#')) {
      fail(
          "a backslash has a space, a comment or a Windows line ending after it, so the shell does not go on with "
          "the next line");
    }
    if (at("<(") || at(">(")) {
      ++at_;
      take_substitution();
    }
    while (at_word()) skip_part();
    if (at_ == start) fail_here();
    if (at("(") && assignment_length(text_.substr(start, at_ - start)) == at_ - start) {
      ++at_;
      descend();
      words_over_lines();
      --depth_;
      expect(")");
    }
    return std::string(text_.substr(start, at_ - start));
  }

  bool take_redirection(ShellNode& node) {
    skip_blanks();
    const std::size_t digits = std::min(text_.find_first_not_of("0123456789", at_), text_.size()) - at_;
    const std::string_view rest = text_.substr(at_ + digits);
    if (rest.starts_with("<(") || rest.starts_with(">(")) return false;
    for (const std::string_view sign : {"<<<", "<<-", "<<", "&>>", "&>", ">>", ">&", "<&", ">|", "<", ">"}) {
      if (!rest.starts_with(sign)) continue;
      const std::string number(text_.substr(at_, digits));
      at_ += digits + sign.size();
      Redirection& added = node.redirections.emplace_back(Redirection{number + std::string(sign), word()});
      if (sign == "<<" || sign == "<<-") {
        added.document = std::make_shared<std::string>();
        documents_.push_back(added);
      }
      return true;
    }
    return false;
  }

  ShellNode made(Kind kind) { return {kind, line()}; }
  static ShellNode around(Kind kind, ShellNode part) {
    ShellNode node{kind, part.line};
    node.parts.push_back(std::move(part));
    return node;
  }

  ShellNode sequence() {
    descend();
    ShellNode node = made(Kind::sequence);
    while (skip_lines(),
           !is_done() && !at(")") && !at(";;") && !is_among(next_word(), "then elif else fi do done esac }")) {
      if (take(";")) continue;
      ShellNode part = chain();
      node.parts.push_back(take("&") ? around(Kind::subshell, std::move(part)) : std::move(part));
      if (at("(")) fail_here();
    }
    --depth_;
    return node;
  }

  ShellNode chain() {
    ShellNode node = around(Kind::chain, pipeline());
    while (take("&&") || take("||")) {
      node.words.emplace_back(text_.substr(at_ - 2, 2));
      skip_lines();
      node.parts.push_back(pipeline());
    }
    return node.parts.size() > 1 ? std::move(node) : std::move(node.parts.front());
  }

  ShellNode pipeline() {
    const bool is_negated = take("!");
    ShellNode node = around(Kind::pipeline, command());
    while (skip_blanks(), !at("||") && (take("|&") || take("|"))) {
      skip_lines();
      node.parts.push_back(command());
    }
    if (node.parts.size() == 1) node = ShellNode(std::move(node.parts.front()));
    return is_negated ? around(Kind::negation, std::move(node)) : std::move(node);
  }

  ShellNode command() {
    descend();
    ShellNode node = compound();
    while (take_redirection(node)) continue;
    --depth_;
    return node;
  }

  ShellNode compound() {
    skip_blanks();
    if (at("((")) return arithmetic(in_double_brackets());
    if (take("(")) return around(Kind::subshell, sequence_to(")"));
    if (take("{")) return sequence_to("}");
    if (take("if")) return choice();
    if (take("case")) return cases();
    if (take("for")) return each();
    if (take("while")) return loop(sequence(), {});
    if (take("until")) return loop(around(Kind::negation, sequence()), {});
    if (take("function")) return function(word());
    return next_word() == "[[" ? condition() : simple();
  }

  ShellNode sequence_to(std::string_view last) {
    ShellNode node = sequence();
    expect(last);
    return node;
  }

  ShellNode simple() {
    ShellNode node = made(Kind::command);
    while (true) {
      if (take_redirection(node)) continue;
      if (!at_word() && !at("<(") && !at(">(")) break;
      node.words.push_back(word());
    }
    if (node.words.size() == 1 && at("()")) return function(node.words.front());
    if (node.words.empty() && node.redirections.empty()) fail_here();
    return node;
  }

  ShellNode function(const std::string& name) {
    take("()");
    skip_lines();
    ShellNode node = around(Kind::function, command());
    node.words = {name};
    return node;
  }

  // The signs of operators and of regular expressions are words here.
  ShellNode condition() {
    ShellNode node = made(Kind::command);
    while (skip_lines(), !take("]]")) {
      if (is_done()) fail("`]]` is missing");
      const std::size_t size = at("&&") || at("||") ? 2 : 1;
      node.words.push_back(at_word() ? word() : std::string(text_.substr(std::exchange(at_, at_ + size), size)));
    }
    return node;
  }

  std::string in_double_brackets() {
    const std::size_t start = at_;
    skip_to(')', "`((`", "$`");
    return std::string(text_.substr(start + 2, at_ - start - 4));
  }

  ShellNode arithmetic(const std::string& text) { return {Kind::command, line(), {"let", '"' + text + '"'}}; }

  ShellNode choice() {
    descend();
    ShellNode node = around(Kind::choice, sequence_to("then"));
    node.parts.push_back(sequence());
    node.parts.push_back(take("elif") ? choice() : (take("else"), sequence_to("fi")));
    --depth_;
    return node;
  }

  ShellNode cases() {
    ShellNode node{Kind::cases, line(), {word()}};
    expect("in");
    while (skip_lines(), !take("esac")) {
      take("(");
      std::vector<std::string> patterns = {word()};
      while (take("|")) patterns.push_back(word());
      expect(")");
      node.parts.emplace_back(sequence()).words = patterns;
      take(";;");
    }
    return node;
  }

  ShellNode each() {
    if (skip_blanks(), at("((")) {
      const std::vector<std::string> three = split(in_double_brackets(), ';');
      if (three.size() != 3) fail("`for ((` needs three parts");
      ShellNode node = around(Kind::sequence, arithmetic(three[0]));
      node.parts.push_back(loop(arithmetic(three[1]), arithmetic(three[2])));
      return node;
    }
    ShellNode node{Kind::each, line(), {word()}};
    if (!take("in")) node.words.emplace_back("\"$@\"");
    while (skip_blanks(), at_word() && next_word() != "do") node.words.push_back(word());
    node.parts.push_back(body());
    return node;
  }

  ShellNode loop(ShellNode condition, ShellNode step) {
    ShellNode node = around(Kind::loop, std::move(condition));
    node.parts.push_back(body());
    node.parts.push_back(std::move(step));
    return node;
  }

  ShellNode body() {
    take(";");
    expect("do");
    return sequence_to("done");
  }

  std::string_view text_;
  std::size_t at_;
  std::size_t counted_ = at_;
  std::size_t line_ = 1;
  int depth_ = 0;
  std::vector<Redirection> documents_;  // whose lines are still to come
};

}  // namespace

ShellNode parse_shell(std::string_view text) { return Parser(text).whole(); }
std::size_t end_of_part(std::string_view text, std::size_t start) { return Parser(text, start).skip_part(); }
std::vector<std::string> array_words(std::string_view text) { return Parser(text).words_over_lines(); }

std::size_t name_length(std::string_view text) {
  if (text.empty() || std::isdigit(static_cast<unsigned char>(text.front())) != 0) return 0;
  return std::ranges::find_if(text, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '_'; }) -
         text.begin();
}

bool is_variable_name(std::string_view name) { return !name.empty() && name_length(name) == name.size(); }

std::size_t assignment_length(std::string_view word) {
  std::size_t at = name_length(word);
  if (at == 0) return 0;
  if (word.substr(at).starts_with('[')) at = std::min(word.find(']'), word.size() - 1) + 1;
  if (word.substr(at).starts_with('+')) ++at;
  return word.substr(at).starts_with('=') ? at + 1 : 0;
}

}  // namespace memplan
