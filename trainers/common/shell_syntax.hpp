#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace memplan {

struct Redirection {
  std::string sign;
  std::string target;
  std::shared_ptr<std::string> document;  // The lines of a here-document come after its command.
};

// A command of the shell's grammar. Its words are as they were written, with their quotes.
struct ShellNode {
  enum class Kind {
    command,
    sequence,
    chain,  // `words` are the `&&` and `||` between the parts
    pipeline,
    subshell,
    negation,
    choice,  // a condition, and the two branches
    cases,   // on `words[0]`; each part has patterns as its words
    each,    // `for words[0] in` the other words
    loop,    // a condition, the body, and the step after it
    function
  };

  Kind kind = Kind::sequence;
  std::size_t line = 0;
  std::vector<std::string> words;
  std::vector<ShellNode> parts;
  std::vector<Redirection> redirections;
};

// A fault in shell text. Whoever catches it knows the file.
struct ShellError {
  std::string cause;
  std::size_t line = 0;
};

// The grammar of POSIX's shell, with bash's arrays, `[[ … ]]` and `(( … ))`.
ShellNode parse_shell(std::string_view text);

// Just past the quotes, the escape or the expansion that starts here, or else past the letter.
std::size_t end_of_part(std::string_view text, std::size_t start);

// Those between the brackets of `NAME=( … )`.
std::vector<std::string> array_words(std::string_view text);

bool is_variable_name(std::string_view name);
std::size_t name_length(std::string_view text);  // of the variable's name at its start

// The length of `NAME=`, `NAME+=` or `NAME[…]=` at the start of a word; 0 if it has none.
std::size_t assignment_length(std::string_view word);

}  // namespace memplan
