#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace memplan {

struct ShellWord {
  std::string text;
  bool is_assignment = false;  // It starts with `NAME=`, unquoted.
  bool is_known = true;        // It needs no variable but those that the line has set, and no command's output.
};

using ShellVariables = std::map<std::string, ShellWord>;

// Splits a line into commands and words: quotes, backslashes, comments, variables and redirections.
class ShellWords {
 public:
  ShellWords(std::string text, std::string home) : text_(std::move(text)), home_(std::move(home)) {}

  bool is_done() const { return at_ >= text_.size(); }

  // The next command, without its redirections, as these variables expand it.
  std::vector<ShellWord> next_command(const ShellVariables& variables);

  // The operator that ended it; `;` at the end of a line.
  const std::string& ending() const { return ending_; }

 private:
  char peek(std::size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : '\0'; }
  void add(char letter);
  void end_word();
  bool read_operator();
  void read_escape(bool is_quoted);
  void read_until(char quote, const ShellVariables& variables);
  void read_expansion(bool is_quoted, const ShellVariables& variables);

  std::string text_;
  std::string home_;
  std::size_t at_ = 0;
  std::string ending_;
  std::vector<ShellWord> words_;
  std::optional<ShellWord> word_;
  bool is_plain_ = true;        // Nothing of the word has been quoted or expanded yet.
  bool is_redirected_ = false;  // The word names where output goes.
};

bool is_variable_name(std::string_view name);

}  // namespace memplan
