#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace memplan {

// What expanding a word asks of the shell. Values may have unknown parts (shell_text.hpp).
class ShellScope {
 public:
  virtual ~ShellScope() = default;

  // The elements of an array, or the one value; none if the variable is unset. `@` holds the arguments.
  virtual std::vector<std::string> values_of(const std::string& name) = 0;
  virtual void assign(const std::string& name, const std::string& value) = 0;
  virtual std::string output_of(std::string_view commands) = 0;
};

// The arguments that a word becomes. Names of files are not matched.
std::vector<std::string> expand_word(std::string_view word, ShellScope& scope);

// Where the shell splits nothing, as in an assignment.
std::string expand_text(std::string_view word, ShellScope& scope);

// For `matches`. What was quoted stands for itself.
std::string expand_pattern(std::string_view word, ShellScope& scope);
bool matches(const std::string& text, const std::string& pattern);

// The lines of a here-document, in which quotes are letters like any other.
std::string expand_document(std::string_view lines, ShellScope& scope);

}  // namespace memplan
