#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "model_specs/hardware/cluster.hpp"
#include "support/host.hpp"

namespace memplan {

// A program that a shell may start. Its words and variables may have unknown parts (shell_text.hpp).
struct ShellCommand {
  std::vector<std::string> words;
  Environment environment;
  std::string folder;
  std::string script;  // empty for a pasted command
  std::size_t line = 0;
  std::map<std::string, std::optional<std::string>> written;  // as in `Launch`
  bool has_link = false;  // A path is given as the one that a link leads to, and may have spaces that the link has not.

  std::string place() const;  // for messages
};

struct ShellReading {
  std::vector<ShellCommand> commands;  // in their order, from each branch that may be taken
  std::vector<std::string> scripts;
  std::vector<std::string> assumptions;
};

// Follows shell text as bash would, into the scripts that it names, and runs nothing. `given` are its variables.
// A text that starts no program gives one command, with its variables and with its `key=value` in lower case.
ShellReading read_shell(const std::string& text, const Environment& given, const Host& host);

// One argument is the text itself. Several are words that a shell has already split, among which only the operators are
// still read.
std::string as_shell_text(const std::vector<std::string>& arguments);

std::string shell_quoted(const std::string& text);

}  // namespace memplan
