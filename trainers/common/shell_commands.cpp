#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "support/text.hpp"
#include "trainers/common/shell_arithmetic.hpp"
#include "trainers/common/shell_files.hpp"
#include "trainers/common/shell_interpreter.hpp"
#include "trainers/common/shell_text.hpp"

namespace memplan {
namespace {

namespace fs = std::filesystem;

bool is_option(const std::string& word) { return word.starts_with('-'); }

// How many of the words are a program that only runs the rest, with its options.
std::size_t wrapper_length(std::span<const std::string> words) {
  const std::string name = fs::path(words.front()).filename();
  const std::string next = words.size() > 1 ? words[1] : "";
  const bool has_verb = is_among(name, "uv poetry pixi conda mamba micromamba") && next == "run";
  if (!has_verb && !is_among(name, "nohup time exec setsid command stdbuf numactl nice timeout srun")) return 0;
  if (name == "command" && is_option(next)) return 0;
  std::size_t length = has_verb ? 2 : 1;
  for (; length < words.size() && is_option(words[length]); ++length) {
    const bool takes_value =
        is_among(words[length],
                 "-n -N -p -c -t -J -o -e -A -w -x -G -m --name --prefix --nodes --ntasks --jobid "
                 "--gres --gpus --partition --ntasks-per-node --cpus-per-task --mpi --with --extra");
    if (takes_value && name != "time") ++length;
  }
  return std::min(words.size(), length + (name == "timeout" ? 1 : 0));
}

}  // namespace

std::vector<std::string> ShellInterpreter::values_of(const std::string& name) {
  if (const auto found = state_.variables.find(name); found != state_.variables.end()) {
    for (const std::string& value : found->second) spend(value.size() + sizeof(std::string));
    return found->second;
  }
  const std::vector<std::string>& arguments = state_.variables["@"];
  const bool is_counted = std::ranges::count(arguments, unknown("$@")) == 0;
  const std::optional<std::int64_t> place = as_integer(name);
  if (name == "#" && is_counted) return {std::to_string(arguments.size())};
  if (place && *place > 0 && *place <= std::ssize(arguments) && is_counted) return {arguments[*place - 1]};
  if (name == "BASH_SOURCE" && !here_.script.empty()) return {host_.absolute(here_.script)};
  if (name == "PWD") return {located(".")};
  if (name == "?" && last_ == true) return {"0"};
  const bool is_outside =
      place ? is_counted
            : is_variable_name(name) && !is_among(name, "RANDOM HOSTNAME USER") && !state_.misses_variables;
  return {unknown('$' + name, is_outside ? kOutsideStart : kUnknownStart)};
}

// What only running could tell, the user can give under the variable's name.
void ShellInterpreter::assign(const std::string& name, const std::string& value) {
  spend(value.size());
  const bool is_commands = first_unknown(value) == value && value.find_first_of("(`") <= 2;
  state_.variables[name] = {!is_known(value) && given_.contains(name) ? given_.at(name)
                            : is_commands                             ? unknown('$' + name)
                                                                      : value};
  if (state_.exports_all) state_.exported.insert(name);
}

void ShellInterpreter::run_assignment(const std::string& word) {
  const std::string name = word.substr(0, name_length(word));
  const std::string sign = word.substr(name.size(), assignment_length(word) - name.size());
  const std::string text = word.substr(name.size() + sign.size());
  std::vector<std::string> values = sign == "+=" ? values_of(name) : std::vector<std::string>();
  if (values.size() == 1 && is_from_outside(values.front())) values.clear();
  if (sign.starts_with('[') || (text.starts_with('(') && text.find("]=") != std::string::npos)) {
    assign(name, unknown('$' + name));
  } else if (text.starts_with('(')) {
    for (const std::string& element : array_words(text.substr(1))) {
      std::ranges::copy(expand_word(element, *this), std::back_inserter(values));
    }
    state_.variables[name] = values;
  } else if (values.size() > 1) {
    values.front() += expand_text(text, *this);
    state_.variables[name] = values;
  } else {
    assign(name, (values.empty() ? "" : values.front()) + expand_text(text, *this));
  }
}

// `export`, `local` and `declare`, whose words are still as they were written.
void ShellInterpreter::declare(Words words) {
  const std::string& builtin = words.front();
  bool exports = builtin == "export";
  for (const std::string& written : words.subspan(1)) {
    const bool is_assignment = assignment_length(written) > 0;
    for (const std::string& word : is_assignment ? std::vector{written} : expand_word(written, *this)) {
      if (is_among(word, "-n -i -l -u")) throw ShellError{fmt::format("`{} {}` is not read", builtin, word)};
      exports |= word == "-x";
      const std::string name = word.substr(0, name_length(word));
      state_.misses_variables |= name.empty() && !is_known(word);
      if (is_option(word) || (name.empty() && !is_known(word))) continue;
      if (name != word && assignment_length(word) == 0) {
        throw ShellError{fmt::format("{} {:.40}: not a variable's name", builtin, word.substr(0, word.find('=')))};
      }
      if (is_among(builtin, "local declare typeset") && shadowed_.contains("@") && !shadowed_.contains(name)) {
        shadowed_[name] = state_.variables.contains(name) ? std::optional(state_.variables[name]) : std::nullopt;
        if (name == word) state_.variables[name] = {};
      }
      if (is_assignment) run_assignment(word);
      if (!is_assignment && name != word) assign(name, word.substr(assignment_length(word)));
      if (exports) state_.exported.insert(name);
    }
  }
}

Success ShellInterpreter::run_test(const ShellNode& node) {
  std::vector<std::string> words;
  for (const std::string& word : Words(node.words).subspan(1)) {
    const bool is_pattern = !words.empty() && is_among(words.back(), "= == !=");
    words.push_back(is_pattern ? expand_pattern(word, *this) : expand_text(word, *this));
  }
  return is_true(words, true, *this);
}

Success ShellInterpreter::run_command(const ShellNode& node) {
  const auto first = std::ranges::find(node.words, 0U, assignment_length);
  const Words assignments(node.words.begin(), first);
  if (first != node.words.end() && *first == "[[") return run_test(node);
  std::vector<std::string> words;
  for (const std::string& word : Words(first, node.words.end())) {
    if (!words.empty() && is_among(words.front(), "export local declare typeset readonly")) {
      std::vector<std::string> written(first, node.words.end());
      written.front() = words.front();
      declare(written);
      return true;
    }
    std::ranges::copy(expand_word(word, *this), std::back_inserter(words));
  }
  if (words.empty()) {
    for (const std::string& word : assignments) run_assignment(word);
    if (here_.script.empty()) settings_.assign(assignments.begin(), assignments.end());
    return true;
  }
  if (assignments.empty()) return dispatch(words);
  // These variables are for the one command. Before flags without a program, those in lower case are settings.
  const ShellState before = saved();
  std::vector<std::string> settings;
  for (const std::string& word : assignments) {
    const std::string name = word.substr(0, name_length(word));
    if (words.front().starts_with("--") && (lowercase(name) == name || !settings.empty())) {
      settings.push_back(expand_text(word, *this));
      continue;
    }
    run_assignment(word);
    state_.exported.insert(name);
  }
  words.insert(words.begin(), settings.begin(), settings.end());
  const Success success = dispatch(words);
  for (const std::string& word : assignments) {
    const std::string name = word.substr(0, name_length(word));
    state_.variables.erase(name);
    if (before.variables.contains(name)) state_.variables[name] = before.variables.at(name);
    if (!before.exported.contains(name)) state_.exported.erase(name);
  }
  return success;
}

Success ShellInterpreter::dispatch(Words words) {
  if (!words.empty() && functions_.contains(words.front())) {
    const Function function = functions_.at(words.front());
    if (function.body == nullptr) throw ShellError{"only running it could tell which `" + words.front() + "` is meant"};
    return call(function.script, words.subspan(1), [&] { return run(*function.body); });
  }
  const bool replaces_shell = !words.empty() && words.front() == "exec" && words.size() > 1;
  while (!words.empty() && wrapper_length(words) > 0) words = words.subspan(wrapper_length(words));
  if (words.empty()) return true;
  std::optional<Success> success = run_builtin(words.front(), words.subspan(1));
  if (!success) success = run_shell(words);
  if (!success) success.emplace(run_program(words));
  if (replaces_shell) state_.is_reached = false;
  return *success;
}

std::optional<Success> ShellInterpreter::run_builtin(const std::string& name, Words arguments) {
  const std::string last = arguments.empty() ? "" : arguments.back();
  if (name == "false") return Success(false);
  if (name == "test") return is_true(arguments, false, *this);
  if (name == "[" && last == "]") return is_true(arguments.first(arguments.size() - 1), false, *this);
  if (name == "read") return read_variables(arguments);
  if (name == "source" || name == ".") return source(arguments);
  if (name == "eval") {
    const std::string text = fmt::format("{}", fmt::join(arguments, " "));
    return call("", std::nullopt, [&] { return run_text(text); });
  }
  if (name == "let") {
    std::string value;
    for (const std::string& word : arguments) value = evaluate(word, *this);
    return is_known(value) ? Success(value != "0") : std::nullopt;
  }
  if (name == "unset") {
    for (const std::string& word : arguments) {
      state_.variables[word] = {};
      state_.exported.erase(word);
    }
  } else if (name == "cd" || name == "pushd") {
    // A folder that is unknown is taken to be the one that memplan runs in.
    state_.folder = is_known(last) ? (fs::path(state_.folder) / last).lexically_normal() : fs::path();
  } else if (name == "set") {
    set(arguments);
  } else if (name == "shift") {
    std::vector<std::string>& rest = state_.variables["@"];
    const std::int64_t count = as_integer(last).value_or(1);
    if (count < 0 || count > std::ssize(rest)) return Success(false);
    if (std::ranges::count(rest, unknown("$@")) == 0) rest.erase(rest.begin(), rest.begin() + count);
  } else if (name == "getopts" && state_.variables["@"].empty()) {
    return Success(false);
  } else if (name == "getopts" || name == "mapfile" || name == "readarray" ||
             (name == "printf" && arguments.size() > 1 && arguments[0] == "-v")) {
    const bool is_second = (name == "getopts" || name == "printf") && arguments.size() > 1;
    const std::string& target = is_second ? arguments[1] : last;
    assign(target, unknown('$' + target));
    return std::optional<Success>(std::in_place);
  } else if (!jump(name, arguments) && !is_among(name, ": true trap ulimit umask shopt wait disown popd")) {
    return std::nullopt;
  }
  return Success(true);
}

bool ShellInterpreter::jump(const std::string& name, Words arguments) {
  if (!is_among(name, "exit return break continue")) return false;
  const std::int64_t number = arguments.empty() ? 0 : as_integer(arguments.front()).value_or(0);
  // Such a check is of the machine or of the script's arguments, and the job is what starts once it has passed.
  if (name == "exit" && number != 0 && conditions_ > doubts_) return true;
  if (number > 1 && (name == "break" || name == "continue")) {
    throw ShellError{fmt::format("`{} {}` is not read", name, number)};
  }
  if (name != "exit") {
    (name == "return" ? jumps_.returned : name == "break" ? jumps_.broken : jumps_.continued).merge(saved());
  }
  state_.is_reached = false;
  return true;
}

void ShellInterpreter::set(Words arguments) {
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (*word == "--") {
      state_.variables["@"].assign(word + 1, arguments.end());
      return;
    }
    if (word->find_first_of("-+") != 0) continue;
    const bool names_it = word + 1 != arguments.end() && word[1] == "allexport";
    if (names_it || word->find('a') != std::string::npos) state_.exports_all = is_option(*word);
  }
}

// It knows a whole text, with `-d ''`, and one line as an array, with `-a`.
Success ShellInterpreter::read_variables(Words arguments) {
  const bool is_array = std::ranges::any_of(arguments, [](const auto& word) { return is_among(word, "-a -ra"); });
  const bool is_whole = std::ranges::count(arguments, "") > 0;
  const std::string separator = expand_text("${IFS- }", *this);
  const bool is_plain = is_known(input_) && !input_.empty() && input_.find('\\') == std::string::npos;
  for (const std::string& name : arguments) {
    if (!is_variable_name(name)) continue;
    const bool keeps_backslashes =
        std::ranges::any_of(arguments, [](const auto& word) { return is_among(word, "-r -rd"); });
    assign(name, is_whole && !input_.empty() && (is_plain || keeps_backslashes) ? std::string(trimmed(input_))
                                                                                : unknown('$' + name));
    if (is_array && is_plain && separator.size() == 1) {
      std::vector<std::string>& values = state_.variables[name] =
          split(input_.substr(0, input_.find('\n')), separator.front());
      std::erase(values, "");
    }
  }
  return std::nullopt;
}

std::string ShellInterpreter::located(const std::string& path) const {
  std::string place = fs::path(host_.absolute(fs::path(state_.folder) / path)).lexically_normal();
  if (place.size() > 1 && place.ends_with('/')) place.pop_back();
  return place;
}

// The path as messages give it.
std::optional<std::string> ShellInterpreter::script_at(const std::string& path) {
  for (const fs::path& folder : {fs::path(state_.folder), fs::path(here_.script).parent_path()}) {
    const std::string place = (folder / path).lexically_normal();
    if (!is_known(path) || !host_.open(place)) continue;
    if (std::ranges::count(reading_.scripts, place) == 0) reading_.scripts.push_back(place);
    return place;
  }
  return std::nullopt;
}

Success ShellInterpreter::source(Words arguments) {
  if (arguments.empty() || sets_up_tools(as_written(arguments.front()))) return true;
  const std::string& path = arguments.front();
  if (const std::optional<std::string> script = script_at(path)) {
    const std::optional<Words> passed = arguments.size() > 1 ? std::optional(arguments.subspan(1)) : std::nullopt;
    return call(*script, passed, [&] { return run_text(read_script(*script, host_)); });
  }
  if (here_.script.empty()) {
    throw ShellError{
        fmt::format("source {}: the variables that it sets are not known; put them in the command", as_written(path))};
  }
  state_.misses_variables = true;
  reading_.assumptions.push_back(
      fmt::format("{}: {} was not found, and is assumed to export nothing that changes the memory", here_.place(),
                  as_written(path)));
  return true;
}

// A shell of its own, for a script or for the text after `-c`, or else `env`.
std::optional<Success> ShellInterpreter::run_shell(Words words) {
  const std::string name = fs::path(words.front()).filename();
  const bool is_shell = is_among(name, "bash sh zsh dash sbatch");
  if (!is_shell && name != "env" && !has_script_ending(name)) return std::nullopt;
  const auto first = is_shell ? std::find_if_not(words.begin() + 1, words.end(), is_option) : words.begin();
  if (first == words.end()) return std::nullopt;
  const bool is_text = is_shell && name != "sbatch" && first[-1].starts_with('-') && first[-1].ends_with('c');
  const std::optional<std::string> script = name == "env" || is_text ? "" : script_at(*first);
  if (!script) return std::nullopt;
  return apart([&] {
    Words rest(first + 1, words.end());
    if (name == "env") return run_env(rest);
    std::erase_if(state_.variables, [&](const auto& variable) {
      const std::string& own = variable.first;
      return !state_.exported.contains(own) && !given_.contains(own) && own != "HOME" && !own.starts_with("SLURM_");
    });
    if (is_text) return call("", rest.subspan(rest.empty() ? 0 : 1), [&] { return run_text(*first); });
    const std::string text = read_script(*script, host_);
    for (const auto& [variable, value] : slurm_variables(text)) {
      state_.variables.try_emplace(variable, 1, value);
    }
    state_.variables["0"] = {host_.absolute(*script)};
    return call(*script, rest, [&] { return run_text(text); });
  });
}

Success ShellInterpreter::run_env(Words words) {
  for (; !words.empty(); words = words.subspan(1)) {
    const std::string& word = words.front();
    if (word == "-u" && words.size() > 1) {
      words = words.subspan(1);
      run_builtin("unset", words.first(1));
    } else if (assignment_length(word) > 0) {
      declare(std::vector<std::string>{"export", shell_quoted(word)});
    } else {
      break;
    }
  }
  return dispatch(words);
}

Success ShellInterpreter::run_program(Words words) {
  const std::string& name = words.front();
  const bool is_path = name == "pwd" || name == "realpath" || (name == "readlink" && words.size() > 2);
  const std::optional<std::string> printed = is_path && is_known(words.back())
                                                 ? located(name == "pwd" ? "." : words.back()) + '\n'
                                                 : printed_by(words, input_, *this);
  output_ += printed && doubts_ == doubts_of_output_ ? *printed : unknown("$(" + name + ')');
  spend(printed.value_or("").size());
  for (const std::string& path : files_written_by(words)) {
    note_file(path, name == "tee" && !is_option(words[1]) ? std::optional(input_) : std::nullopt);
  }
  if (name == "ln" && words.size() == 4 && !is_known(words[3])) {
    // A link with an unknown name means what it leads to.
    for (auto& [variable, values] : state_.variables) std::ranges::replace(values, words[3], words[2]);
    here_.has_link = true;
  }
  if (printed || is_among(name, "echo printf mkdir ln sleep date conda mamba micromamba module pip pip3")) return true;
  reading_.commands.push_back(started(words));
  return std::nullopt;
}

void ShellInterpreter::note_file(const std::string& path, std::optional<std::string> text) {
  if (!is_known(path)) return;
  spend(text.value_or("").size());
  here_.written[located(path)] = text && is_known(*text) && doubts_ == 0 ? std::move(text) : std::nullopt;
}

ShellCommand ShellInterpreter::started(Words words) {
  ShellCommand command = here_;
  command.words.assign(words.begin(), words.end());
  command.folder = state_.folder;
  for (const auto& [path, text] : command.written) spend(path.size() + text.value_or("").size());
  for (const auto& [name, values] : saved().variables) {
    if (state_.exported.contains(name) && !values.empty()) command.environment[name] = values.front();
  }
  return command;
}

}  // namespace memplan
