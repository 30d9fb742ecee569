#include "trainers/common/shell_words.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "support/errors.hpp"

namespace memplan {
namespace {

// Variables that are made of each other can double the text at each step.
constexpr std::size_t kLongestWord = 1 << 17;
constexpr std::size_t kMostWords = 1 << 12;

[[noreturn]] void refuse(const std::string& cause) { throw InputError("the command after --: " + cause); }

bool is_name_letter(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

// Just past `$NAME`, `${…}`, `$(…)` or a pair of backquotes.
std::size_t end_of_expansion(const std::string& text, std::size_t start) {
  if (text[start] == '`') {
    const std::size_t end = text.find('`', start + 1);
    if (end == std::string::npos) refuse("a backquote is opened and never closed");
    return end + 1;
  }
  std::size_t at = start + 1;
  if (text[at] == '@' || text[at] == '*') return at + 1;
  if (text[at] != '{' && text[at] != '(') {
    while (at < text.size() && is_name_letter(text[at])) ++at;
    return at;
  }
  const char opening = text[at];
  for (int depth = 0; at < text.size(); ++at) {
    depth += text[at] == opening ? 1 : text[at] == (opening == '{' ? '}' : ')') ? -1 : 0;
    if (depth == 0) return at + 1;
  }
  refuse(fmt::format("`${}` is never closed", opening));
}

}  // namespace

bool is_variable_name(std::string_view name) {
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name.front())) == 0 &&
         std::ranges::all_of(name, is_name_letter);
}

void ShellWords::add(char letter) {
  if (!word_) word_.emplace();
  word_->text += letter;
  if (word_->text.size() > kLongestWord || words_.size() > kMostWords) refuse("it is longer than a command can be");
}

void ShellWords::end_word() {
  if (word_ && !std::exchange(is_redirected_, false)) words_.push_back(*word_);
  word_.reset();
  is_plain_ = true;
}

// Returns whether it ends the command.
bool ShellWords::read_operator() {
  const char letter = peek();
  if (letter == '(' || letter == ')' || (letter == '<' && peek(1) == '<')) {
    refuse(fmt::format("`{}` is not read; put a value that has one in quotes", letter));
  }
  if (letter == '<' || letter == '>' || (letter == '&' && peek(1) == '>')) {
    if (word_ && is_plain_ && word_->text.find_first_not_of("0123456789") == std::string::npos) word_.reset();
    end_word();
    at_ = std::min(text_.size(), text_.find_first_not_of("<>&", at_));
    is_redirected_ = true;
    return false;
  }
  end_word();
  const bool is_double = (letter == '&' || letter == '|') && (peek(1) == letter || peek(1) == '&');
  ending_ = letter == '\n' ? ";" : text_.substr(at_, is_double ? 2 : 1);
  at_ += is_double ? 2 : 1;
  return true;
}

void ShellWords::read_escape(bool is_quoted) {
  const char next = peek(1);
  if (next == '\n' || next == '\0') {
    at_ += 2;
    return;
  }
  const std::size_t after = text_.find_first_not_of(" \t\r", at_ + 1);
  if (!is_quoted && !word_ && after > at_ + 1 && after != std::string::npos && text_[after] == '\n') {
    refuse("a backslash has a space or a Windows line ending after it, so the shell does not go on with the next line");
  }
  const bool escapes = !is_quoted || std::string_view("$`\"\\").find(next) != std::string_view::npos;
  add(escapes ? next : '\\');
  at_ += escapes ? 2 : 1;
}

void ShellWords::read_until(char quote, const ShellVariables& variables) {
  if (!word_) word_.emplace();
  for (++at_; peek() != quote;) {
    if (is_done()) refuse("a quote is opened and never closed");
    if (quote == '"' && peek() == '\\') {
      read_escape(true);
    } else if (quote == '"' && (peek() == '$' || peek() == '`')) {
      read_expansion(true, variables);
    } else {
      add(text_[at_++]);
    }
  }
  ++at_;
}

void ShellWords::read_expansion(bool is_quoted, const ShellVariables& variables) {
  const std::size_t start = at_;
  at_ = end_of_expansion(text_, start);
  const std::string written = text_.substr(start, at_ - start);
  const auto found =
      variables.find(written.starts_with("${") ? written.substr(2, written.size() - 3) : written.substr(1));
  const ShellWord value = found != variables.end() ? found->second : ShellWord{written, false, written == "$"};
  const bool is_split = !is_quoted && value.is_known &&
                        !(word_ && word_->is_assignment && std::ranges::all_of(words_, [](const ShellWord& word) {
                            return word.is_assignment || word.text == "export";
                          }));
  for (const char letter : value.text) {
    if (is_split && std::isspace(static_cast<unsigned char>(letter)) != 0) {
      end_word();
    } else {
      add(letter);
    }
  }
  if (word_) word_->is_known &= value.is_known;
}

std::vector<ShellWord> ShellWords::next_command(const ShellVariables& variables) {
  ending_ = ';';
  while (!is_done()) {
    const char letter = peek();
    if (letter == ' ' || letter == '\t' || letter == '\r') {
      end_word();
      ++at_;
    } else if (letter == '#' && !word_) {
      at_ = std::min(text_.size(), text_.find('\n', at_));
    } else if (std::string_view("\n;&|<>()").find(letter) != std::string_view::npos) {
      if (read_operator()) break;
    } else if (letter == '\\') {
      read_escape(false);
    } else if (letter == '\'' || letter == '"') {
      read_until(letter, variables);
      is_plain_ = false;
    } else if (letter == '$' || letter == '`') {
      read_expansion(false, variables);
      is_plain_ = false;
    } else if (letter == '~' && peek(1) == '/' && (!word_ || (word_->is_assignment && word_->text.ends_with('=')))) {
      for (const char part : home_) add(part);
      ++at_;
    } else {
      if (letter == '=' && word_ && is_plain_ && is_variable_name(word_->text)) word_->is_assignment = true;
      add(text_[at_++]);
    }
  }
  end_word();
  return std::exchange(words_, {});
}

}  // namespace memplan
