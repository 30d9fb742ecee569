#include "trainers/common/shell.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "support/errors.hpp"
#include "support/text.hpp"
#include "trainers/common/shell_arithmetic.hpp"
#include "trainers/common/shell_interpreter.hpp"
#include "trainers/common/shell_text.hpp"

namespace memplan {
namespace {

using Kind = ShellNode::Kind;

// Work is counted in bytes that are copied. The limit is some thousands of commands.
constexpr std::size_t kMostWork = 1 << 26;
constexpr std::size_t kWorkOfCommand = 1 << 11;
constexpr int kDeepestCall = 100;

// Gives a variable another value until the end of a block.
template <typename Value>
class Meanwhile {
 public:
  Meanwhile(Value& variable, Value value) : variable_(variable), before_(std::exchange(variable, std::move(value))) {}
  Meanwhile(const Meanwhile&) = delete;
  Meanwhile& operator=(const Meanwhile&) = delete;
  ~Meanwhile() { variable_ = std::move(before_); }

 private:
  Value& variable_;
  Value before_;
};

// `{1..4}` is counted out. What depends on the files in a folder, or on other braces, is unknown.
std::vector<std::string> loop_values(const std::string& word, ShellScope& scope) {
  std::size_t at = 0;
  while (at < word.size() && std::string_view("*?{").find(word[at]) == std::string::npos) at = end_of_part(word, at);
  if (at == word.size()) return expand_word(word, scope);
  const std::size_t dots = word.find("..");
  if (at > 0 || dots == std::string::npos || !word.ends_with('}')) return {unknown(word)};
  return expand_word(fmt::format("$(seq '{}' '{}')", as_integer(word.substr(1, dots - 1)).value_or(-1),
                                 word.substr(dots + 2, word.size() - dots - 3)),
                     scope);
}

}  // namespace

ShellInterpreter::ShellInterpreter(const Environment& given, const Host& host) : given_(given), host_(host) {
  state_.variables = {{"HOME", {host.variable("HOME")}}, {"@", {}}};
  for (const auto& [name, value] : given) state_.variables[name] = {value};
}

ShellReading ShellInterpreter::read(const std::string& text) {
  try {
    if (as_written(text) != text) throw ShellError{"it holds control characters"};
    run_text(text);
    if (reading_.commands.empty()) {
      std::vector<std::string> words;
      for (const std::string& word : settings_) {
        const std::string name = word.substr(0, name_length(word));
        if (lowercase(name) == name || !words.empty()) {
          words.push_back(expand_text(word, *this));
        } else {
          state_.exported.insert(name);
        }
      }
      reading_.commands.push_back(started(words));
    }
  } catch (const ShellError& error) {
    if (error.line > 0) here_.line = error.line;
    throw InputError(fmt::format("{}: {}", here_.place(), error.cause));
  }
  return reading_;
}

void ShellInterpreter::spend(std::size_t work) {
  work_ += work;
  if (work_ > kMostWork) throw ShellError{"it is too long to follow, or a loop does not end"};
}

ShellState ShellInterpreter::saved() {
  spend(state_.bytes());
  return state_;
}

Success ShellInterpreter::run_text(std::string_view text) {
  spend(text.size());
  try {
    texts_.push_back(parse_shell(text));
  } catch (const ShellError& error) {
    throw ShellError{error.cause, counts_lines_ ? error.line : 0};
  }
  return run(texts_.back());
}

Success ShellInterpreter::run(const ShellNode& node) {
  if (!state_.is_reached) return std::nullopt;
  if (counts_lines_ && node.line > 0) here_.line = node.line;
  const Meanwhile depth(depth_, depth_ + 1);
  if (depth_ > kDeepestCall) throw ShellError{"it is nested too deeply"};
  spend(kWorkOfCommand);
  return last_ = node.redirections.empty() ? run_kind(node) : redirected(node);
}

Success ShellInterpreter::run_kind(const ShellNode& node) {
  const auto part = [&](std::size_t index) { return [this, &node, index] { return run(node.parts[index]); }; };
  Success success = true;
  switch (node.kind) {
    case Kind::command: return run_command(node);
    case Kind::sequence:
      for (const ShellNode& next : node.parts) success = run(next);
      break;
    case Kind::chain: return run_chain(node);
    case Kind::pipeline: return run_pipeline(node);
    case Kind::subshell: return apart(part(0));
    case Kind::negation: success = part(0)(); return success ? Success(!*success) : std::nullopt;
    case Kind::choice: return choose(part(0)(), part(1), part(2));
    case Kind::cases: return run_cases(expand_text(node.words.front(), *this), node.parts);
    case Kind::each: return run_each(node);
    case Kind::loop: return repeat(part(0), node.parts[1], node.parts[2]);
    case Kind::function:
      functions_[node.words.front()] = {
          doubts_ > 0 && functions_.contains(node.words.front()) ? nullptr : node.parts.data(), here_.script};
  }
  return success;
}

Success ShellInterpreter::apart(const Action& action) {
  const Meanwhile state(state_, saved());
  const Meanwhile jumps(jumps_, {});
  return action();
}

std::string ShellInterpreter::captured(const Action& action) {
  const Meanwhile output(output_, {});
  const Meanwhile doubts(doubts_of_output_, doubts_);
  action();
  return output_;
}

std::string ShellInterpreter::output_of(std::string_view commands) {
  const Meanwhile lines(counts_lines_, false);
  const std::size_t known_commands = reading_.commands.size();
  const std::string output = captured([&] { return apart([&] { return run_text(commands); }); });
  reading_.commands.resize(known_commands);  // A job is not started for what it prints.
  return output;
}

Success ShellInterpreter::choose(Success condition, const Action& first, const Action& second) {
  const Meanwhile conditions(conditions_, conditions_ + 1);
  if (condition) return *condition ? first() : second();
  const Meanwhile doubts(doubts_, doubts_ + 1);
  ShellState other = saved();
  const Success success = first();
  std::swap(other, state_);
  const bool is_same = second() == success;
  state_.merge(other);
  return is_same ? success : std::nullopt;
}

Success ShellInterpreter::run_chain(const ShellNode& node) {
  Success success = run(node.parts.front());
  for (std::size_t index = 1; index < node.parts.size(); ++index) {
    const bool needs_success = node.words[index - 1] == "&&";
    const Action next = [&] { return run(node.parts[index]); };
    const Action stay = [&] { return Success(!needs_success); };
    success = needs_success ? choose(success, next, stay) : choose(success, stay, next);
  }
  return success;
}

Success ShellInterpreter::run_pipeline(const ShellNode& node) {
  const Meanwhile input(input_, input_);
  Success success;
  for (const ShellNode& part : node.parts) {
    input_ = captured([&] { return success = apart([&] { return run(part); }); });
  }
  output_ += input_;
  return success;
}

Success ShellInterpreter::run_cases(const std::string& value, std::span<const ShellNode> cases) {
  if (cases.empty()) return true;
  if (conditions_ > kDeepestCall) throw ShellError{"`case` has too many branches"};
  Success is_matched = false;
  for (const std::string& word : cases.front().words) {
    const std::string pattern = expand_pattern(word, *this);
    if (pattern == "*" || (is_known(value + pattern) && matches(value, pattern))) {
      is_matched = true;
    } else if (!is_known(value + pattern) && is_matched == false) {
      is_matched.reset();
    }
  }
  return choose(
      is_matched, [&] { return run(cases.front()); }, [&] { return run_cases(value, cases.subspan(1)); });
}

Success ShellInterpreter::run_each(const ShellNode& node) {
  std::vector<std::string> values;
  for (const std::string& word : std::span(node.words).subspan(1)) {
    std::ranges::copy(loop_values(word, *this), std::back_inserter(values));
  }
  const std::string& name = node.words.front();
  const bool is_counted = std::ranges::none_of(
      values, [](const std::string& value) { return !value.empty() && first_unknown(value) == value; });
  std::size_t next = 0;
  const Action take_next = [&]() -> Success {
    if (is_counted && next == values.size()) return false;
    assign(name, is_counted ? values[next++] : unknown('$' + name));
    return is_counted ? Success(true) : std::nullopt;
  };
  return repeat(take_next, node.parts.front(), is_counted ? node : ShellNode());
}

// Once it is unknown whether the loop has ended, each round forgets what it changes, until one changes nothing.
Success ShellInterpreter::repeat(const Action& condition, const ShellNode& body, const ShellNode& step) {
  const Meanwhile broken(jumps_.broken, {.is_reached = false});
  const Meanwhile continued(jumps_.continued, {.is_reached = false});
  const Meanwhile doubts(doubts_, doubts_);
  const bool has_list = step.kind == Kind::each;
  while (state_.is_reached) {
    const ShellState before = saved();
    const Success goes_on = condition();
    if (goes_on == false) break;
    if (!goes_on) jumps_.broken.merge(state_);
    if (jumps_.broken.is_reached) ++doubts_;
    run(body);
    state_.merge(std::exchange(jumps_.continued, {.is_reached = false}));
    if (has_list || !state_.is_reached) continue;
    run(step);
    if (jumps_.broken.is_reached) state_.merge(before);
    if (state_ == before) break;
  }
  state_.merge(jumps_.broken);
  return true;
}

Success ShellInterpreter::redirected(const ShellNode& node) {
  const Meanwhile input(input_, input_);
  std::optional<Redirection> output;
  for (const auto& [sign, target, document] : node.redirections) {
    if (document) {
      input_ = target.find_first_of("'\"\\") != std::string::npos ? *document : expand_document(*document, *this);
    } else if (sign.starts_with('<')) {
      input_ = sign == "<<<" ? expand_text(target, *this) + '\n' : unknown("$(<" + target + ')');
    } else if (is_among(sign, "> >> >| 1> 1>> &> &>> >& 1>&")) {
      output = {sign, expand_text(target, *this)};
    }
  }
  if (!output) return run_kind(node);
  Success success;
  const std::string text = captured([&] { return success = run_kind(node); });
  note_file(output->target, output->sign.ends_with(">>") ? std::nullopt : std::optional(text));
  return success;
}

// Runs a function or the text of a file, which `return` leaves. Without a `script`, it is text that a command was
// given.
Success ShellInterpreter::call(const std::string& script, std::optional<Words> arguments, const Action& action) {
  const ShellCommand caller = {.script = here_.script, .line = here_.line};
  const Meanwhile lines(counts_lines_, !script.empty());
  const Meanwhile returned(jumps_.returned, {.is_reached = false});
  const Meanwhile shadowed(shadowed_, {});
  if (!script.empty()) here_.script = script;
  if (arguments) {
    shadowed_["@"] = std::exchange(state_.variables["@"], {arguments->begin(), arguments->end()});
  }
  const Success success = action();
  const bool has_returned = jumps_.returned.is_reached;
  state_.merge(jumps_.returned);
  for (const auto& [name, values] : shadowed_) {
    state_.variables.erase(name);
    if (values) state_.variables[name] = *values;
  }
  here_.script = caller.script;
  here_.line = caller.line;
  return has_returned ? std::nullopt : success;
}

std::string ShellCommand::place() const {
  return script.empty() ? "the command after --" : fmt::format("{}:{}", script, line);
}

ShellReading read_shell(const std::string& text, const Environment& given, const Host& host) {
  return ShellInterpreter(given, host).read(text);
}

std::string as_shell_text(const std::vector<std::string>& arguments) {
  if (arguments.size() == 1) return arguments.front();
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

std::string shell_quoted(const std::string& text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + '\'';
}

}  // namespace memplan
