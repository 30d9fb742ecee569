#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "trainers/common/shell.hpp"
#include "trainers/common/shell_programs.hpp"
#include "trainers/common/shell_state.hpp"
#include "trainers/common/shell_syntax.hpp"
#include "trainers/common/shell_words.hpp"

namespace memplan {

// Follows a script without running a program. Where a condition is unknown it follows both branches, and then merges
// their states. shell.cpp has the flow of control, and shell_commands.cpp the single commands.
class ShellInterpreter : private ShellScope {
 public:
  ShellInterpreter(const Environment& given, const Host& host);

  ShellReading read(const std::string& text);

 private:
  using Words = std::span<const std::string>;
  using Action = std::function<Success()>;

  // The states in which `break`, `continue` and `return` have been met, until the flow gets to where they lead.
  struct Jumps {
    ShellState broken{.is_reached = false};
    ShellState continued{.is_reached = false};
    ShellState returned{.is_reached = false};
  };

  // The body is null if branches have defined different ones.
  struct Function {
    const ShellNode* body;
    std::string script;
  };

  std::vector<std::string> values_of(const std::string& name) override;
  void assign(const std::string& name, const std::string& value) override;
  std::string output_of(std::string_view commands) override;

  void spend(std::size_t work);
  ShellState saved();
  Success run_text(std::string_view text);
  Success run(const ShellNode& node);
  Success run_kind(const ShellNode& node);
  Success apart(const Action& action);
  std::string captured(const Action& action);
  Success choose(Success condition, const Action& first, const Action& second);
  Success run_chain(const ShellNode& node);
  Success run_pipeline(const ShellNode& node);
  Success run_cases(const std::string& value, std::span<const ShellNode> cases);
  Success run_each(const ShellNode& node);
  Success repeat(const Action& condition, const ShellNode& body, const ShellNode& step);
  Success redirected(const ShellNode& node);
  Success call(const std::string& script, std::optional<Words> arguments, const Action& action);

  Success run_command(const ShellNode& node);
  Success run_test(const ShellNode& node);
  void run_assignment(const std::string& word);
  void declare(Words words);
  Success dispatch(Words words);
  std::optional<Success> run_builtin(const std::string& name, Words arguments);
  bool jump(const std::string& name, Words arguments);
  void set(Words arguments);
  Success read_variables(Words arguments);
  Success source(Words arguments);
  std::optional<Success> run_shell(Words words);
  Success run_env(Words words);
  std::optional<std::string> script_at(const std::string& path);
  Success run_program(Words words);
  void note_file(const std::string& path, std::optional<std::string> text);
  ShellCommand started(Words words);
  std::string located(const std::string& path) const;

  const Environment& given_;
  const Host& host_;
  ShellState state_;
  Jumps jumps_;
  std::list<ShellNode> texts_;  // They outlive the functions that they define.
  std::map<std::string, Function> functions_;
  std::map<std::string, std::optional<std::vector<std::string>>> shadowed_;  // by the running function's `local`
  ShellCommand here_;
  std::vector<std::string> settings_;  // the last line of `key=value`
  ShellReading reading_;
  std::string input_;
  std::string output_;
  Success last_ = true;
  int depth_ = 0;
  int conditions_ = 0;        // around the running command
  int doubts_ = 0;            // those of them that are unknown
  int doubts_of_output_ = 0;  // those that were around the command whose output is taken
  bool counts_lines_ = true;  // False within text that a command was given.
  std::size_t work_ = 0;
};

}  // namespace memplan
