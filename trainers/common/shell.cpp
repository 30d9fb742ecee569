#include "trainers/common/shell.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <span>

#include "support/errors.hpp"
#include "support/text.hpp"
#include "trainers/common/shell_words.hpp"

namespace memplan {
namespace {

using Words = std::vector<ShellWord>;

bool is_among(const std::string& word, std::string_view words) {
  return std::ranges::count(split(words, ' '), word) > 0;
}

std::string name_in(const ShellWord& assignment) { return assignment.text.substr(0, assignment.text.find('=')); }

std::string as_text(const std::vector<std::string>& arguments) {
  std::string text;
  for (const std::string& argument : arguments) {
    // Lines that were joined by pasting leave their backslashes, or the spaces that those have escaped.
    const std::string word(trimmed(argument));
    if (word == "\\" || (word.empty() && !argument.empty())) continue;
    const std::size_t sign = word.find('=');
    const bool is_operator = is_among(word, "&& || ; | |& & <") || word.starts_with('>') || word.starts_with("&>") ||
                             word.starts_with("1>") || word.starts_with("2>");
    const std::size_t plain = is_operator                                                           ? word.size()
                              : sign != std::string::npos && is_variable_name(word.substr(0, sign)) ? sign + 1
                                                                                                    : 0;
    text += word.substr(0, plain) + (is_operator ? "" : shell_quoted(word.substr(plain))) + ' ';
  }
  return text;
}

// The state that the commands of one line pass on to each other.
class Shell {
 public:
  explicit Shell(const std::string& home) : variables_{{"HOME", {home}}} {}

  const ShellVariables& variables() const { return variables_; }
  bool has_job() const { return job_.has_value(); }

  // A line that starts no program gives only variables, and settings in lower case.
  ShellCommand job() const { return job_ ? *job_ : Shell(*this).start(assignments_); }

  void run(const Words& words, bool is_apart) {
    const auto program = std::ranges::find(words, false, &ShellWord::is_assignment);
    if (program != words.end() && !is_builtin(program->text)) {
      if (is_harmless({program, words.end()})) return;
      if (job_) {
        throw InputError(
            fmt::format("the command after --: `{:.40}` starts a second command; give only the job's, and end "
                        "each of its lines with a backslash",
                        program->text));
      }
      job_ = Shell(*this).start(words);
    } else if (is_apart) {
      return;
    } else if (program == words.end()) {
      for (const ShellWord& word : words) assign(word, exports_all_);
      assignments_ = words;
    } else {
      run_builtin(program->text, {program + 1, words.end()});
    }
  }

 private:
  static bool is_builtin(const std::string& name) { return is_among(name, "export unset set cd"); }

  // These set no variable that memory depends on.
  static bool is_harmless(std::span<const ShellWord> words) {
    const std::string& name = words.front().text;
    const std::string next = words.size() > 1 ? words[1].text : "";
    if (name == "source" || name == ".") {
      if (is_among(std::filesystem::path(next).filename(), "activate conda.sh set_env.sh")) return true;
      throw InputError(
          fmt::format("{} {}: the variables that it sets are not known; put them in the command", name, next));
    }
    return is_among(name, "echo tee tail grep mkdir ulimit wait disown exit date sleep pwd nvidia-smi npu-smi") ||
           (is_among(name, "conda mamba micromamba") && next == "activate");
  }

  void assign(const ShellWord& word, bool exports) {
    const std::string name = name_in(word);
    if (!is_variable_name(name)) throw InputError(fmt::format("export {:.40}: not a variable's name", name));
    if (name != word.text) variables_[name] = {word.text.substr(name.size() + 1), false, word.is_known};
    if (exports) exported_.insert(name);
  }

  void unset(const std::string& name) {
    variables_[name] = {};
    exported_.erase(name);
  }

  void run_builtin(const std::string& name, const Words& arguments) {
    for (const ShellWord& word : arguments) {
      if (name == "export") assign(word, true);
      if (name == "unset") unset(word.text);
      if (name == "cd") folder_ /= word.text;
      if (name == "set" && word.text.find_first_of("-+") == 0 && word.text.find('a') != std::string::npos) {
        exports_all_ = word.text.starts_with('-');
      }
    }
  }

  // Passes over the variables before the program, and the programs that only run another.
  ShellCommand start(std::span<const ShellWord> words) {
    const auto first = std::ranges::find(words, false, &ShellWord::is_assignment);
    const bool has_program = first != words.end() && !first->text.starts_with("--");
    while (!words.empty()) {
      const ShellWord& word = words.front();
      const std::string next = words.size() > 1 ? words[1].text : "";
      std::size_t taken = 1;
      if (word.is_assignment ||
          (is_in_env_ && word.text.find('=') != std::string::npos && !word.text.starts_with('-'))) {
        if (!has_program && lowercase(name_in(word)) == name_in(word)) break;
        assign(word, true);
      } else if (is_in_env_ && word.text == "-u" && !next.empty()) {
        unset(next);
        taken = 2;
      } else if (word.text == "uv" && next == "run") {
        taken = 2;
      } else if (is_among(std::filesystem::path(word.text).filename(), "env nohup time exec setsid command")) {
        is_in_env_ = word.text.ends_with("env");
      } else {
        break;
      }
      words = words.subspan(taken);
    }
    ShellCommand command{.folder = folder_};
    for (const ShellWord& word : words) command.words.push_back(word.text);
    for (const auto& [name, value] : variables_) {
      if (!exported_.contains(name)) continue;
      if (value.is_known) {
        command.environment[name] = value.text;
      } else {
        command.unknown_variables.push_back(name);
      }
    }
    return command;
  }

  ShellVariables variables_;
  std::set<std::string> exported_;
  bool exports_all_ = false;
  bool is_in_env_ = false;  // Its arguments are assignments even in quotes.
  std::filesystem::path folder_;
  Words assignments_;
  std::optional<ShellCommand> job_;
};

}  // namespace

std::string shell_quoted(const std::string& text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + '\'';
}

ShellCommand read_shell_line(const std::vector<std::string>& arguments, const std::string& home) {
  ShellWords line(arguments.size() == 1 ? arguments.front() : as_text(arguments), home);
  Shell shell(home);
  std::string before = ";";
  while (!line.is_done()) {
    const Words words = line.next_command(shell.variables());
    if (words.empty()) continue;
    if (before == "||" && words.front().text != "exit" && !shell.has_job()) {
      throw InputError("the command after --: only running it could tell whether what follows `||` runs");
    }
    // A command in a pipeline or in the background has a shell of its own.
    shell.run(words, before.front() == '|' || line.ending() == "&" || line.ending() == "|");
    before = line.ending();
  }
  return shell.job();
}

}  // namespace memplan
