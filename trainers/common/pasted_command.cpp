#include "trainers/common/pasted_command.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <span>

#include "support/secrets.hpp"
#include "support/text.hpp"
#include "trainers/common/argument_types.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/launchers.hpp"
#include "trainers/common/shell.hpp"
#include "trainers/common/shell_words.hpp"
#include "trainers/common/transformers_trainer.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

using Words = std::vector<std::string>;

struct Flag {
  std::string name;
  Words values;
};

[[noreturn]] void refuse_stray(const std::string& word, const std::string& after) {
  const bool is_unexpanded = word.find_first_of("$`") != std::string::npos;
  throw InputError(fmt::format(
      "the command after --: {:.60}{}: {}", shown_value(after, word), after.empty() ? "" : ", after --" + after,
      is_unexpanded ? "only your shell knows what this holds; write it out" : "no option takes this word"));
}

// The words before the first flag go to one without a name.
std::vector<Flag> as_flags(std::span<const std::string> words) {
  std::vector<Flag> flags(1);
  bool is_closed = false;
  for (const std::string& word : words) {
    // argparse takes a word with a dash for a flag, unless it is a number or has a space.
    if (word.starts_with('-') && (word.size() < 3 || word[1] != '-') && !parse_number(word) &&
        word.find(' ') == std::string::npos) {
      refuse_stray(word, flags.back().name);
    }
    if (!word.starts_with("--")) {
      if (is_closed) refuse_stray(word, flags.back().name);
      flags.back().values.push_back(word);
      continue;
    }
    const std::size_t sign = word.find('=');
    Flag& flag = flags.emplace_back(Flag{word.substr(0, sign).substr(2)});
    const bool is_mixed = flag.name.find('-') != std::string::npos && flag.name.find('_') != std::string::npos;
    std::ranges::replace(flag.name, '-', '_');
    if (is_mixed || !is_variable_name(flag.name)) refuse_stray(word, "");
    is_closed = sign != std::string::npos;
    if (is_closed) flag.values.push_back(word.substr(sign + 1));
  }
  return flags;
}

// argparse takes any start of a name that only one has.
std::string whole_key(const std::string& name, const KeyTable& keys) {
  if (keys.knows(name)) return name;
  Words longer = keys.keys();
  std::erase_if(longer, [&](const std::string& key) { return !key.starts_with(name) || keys.arguments(key).empty(); });
  if (longer.size() > 1) {
    throw InputError(fmt::format("--{}: could be {} or {}; write it out", name, longer[0], longer[1]));
  }
  // Each name is there with underscores and with dashes.
  if (!longer.empty() && name.find('_') == std::string::npos && longer.front().find('_') != std::string::npos) {
    throw InputError(fmt::format("--{}: the trainer does not take this short form; write --{}", name, longer.front()));
  }
  return longer.empty() ? name : longer.front();
}

Json value_of(const Flag& flag, const std::string& key, const KeyTable& keys) {
  using Type = Argument::Type;
  const std::span<const Argument> arguments = keys.arguments(key);
  const Type type = arguments.empty() ? Type::any : arguments.back().type;
  if (flag.values.empty()) {
    if (type == Type::flag || type == Type::any) return true;
    if (key == "flash_attn") return "fa2";  // It was a switch before LLaMA-Factory 0.7.
    throw InputError(fmt::format("--{}: needs a value", flag.name));
  }
  const bool takes_several =
      type == Type::list || (type == Type::any && !keys.treats_as(key, "read") && !keys.treats_as(key, "megatron"));
  for (const std::string& more : std::span(flag.values).subspan(1)) {
    if (!takes_several || more.find_first_of("$`") != std::string::npos) refuse_stray(more, flag.name);
  }
  const std::string& first = flag.values.front();
  if (type == Type::list || flag.values.size() > 1) return flag.values;
  // transformers' training_args.py, TrainingArguments.__post_init__, reads a section from JSON text.
  if (type == Type::any && first.starts_with('{')) return Document::parse_json(first, "--" + flag.name).root();
  return parse_argument(key, first, keys, "--" + flag.name);
}

// hf_argparser.py, HfArgumentParser._parse_dataclass_field, lets a flag stand alone only if its default is not None.
void refuse_bare_flag(const Flag& flag, const KeyTable& keys) {
  const std::span<const Argument> arguments = keys.arguments(flag.name);
  if (flag.values.empty() && !arguments.empty() && arguments.back().type == Argument::Type::flag &&
      arguments.back().is_optional) {
    throw InputError(fmt::format("--{0}: the trainer needs a value here; write --{0} true", flag.name));
  }
}

std::string as_override(const Flag& flag, const KeyTable& keys) {
  if (flag.values.empty() && flag.name.starts_with("no_") && keys.knows(flag.name.substr(3))) {
    const std::string negated = flag.name.substr(3);
    const std::span<const Argument> arguments = keys.arguments(negated);
    // hf_argparser.py, HfArgumentParser._parse_dataclass_field, adds this form only where the default is true.
    if (arguments.empty() || arguments.back().is_on_by_default) return negated + "=false";
    throw InputError(fmt::format("--{}: the trainer has no such flag; write --{} false", flag.name, negated));
  }
  const std::string key = whole_key(flag.name, keys);
  return key + '=' + value_of(flag, key, keys).dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool is_config(const std::string& word) {
  return word.ends_with(".yaml") || word.ends_with(".yml") || word.ends_with(".json");
}

Program find_program(const LauncherCall& call, Request& request) {
  Launch& launch = request.launch;
  const Words& words = call.program;
  if (words.empty() ||
      (launch.launcher == Launcher::trainers &&
       (words.front().starts_with("--") || words.front().find('=') != std::string::npos || is_config(words.front())))) {
    return {.reads_node_variables = true};
  }
  launch.is_pasted = true;
  for (const TransformersTrainer* trainer : trainers()) {
    const std::optional<Program> program = trainer->find_program(words);
    if (!program) continue;
    if (!request.trainer.empty() && request.trainer != trainer->id()) {
      throw InputError(
          fmt::format("--trainer {}: the command after -- starts {}; keep one", request.trainer, trainer->id()));
    }
    request.trainer = trainer->id();
    if (program->is_launcher && launch.launcher > Launcher::python) {
      throw InputError(words.front() +
                       ": it starts the ranks itself, so each of the launcher's would start them again");
    }
    if (program->is_launcher) launch.launcher = Launcher::trainers;
    if (!program->is_launcher && launch.launcher == Launcher::trainers) launch.launcher = Launcher::python;
    return *program;
  }
  if (!words.front().ends_with(".py")) {
    throw InputError(
        fmt::format("the command after --: `{:.60}` is not a trainer or a launcher that memplan reads; those are "
                    "llamafactory-cli, trl, python, torchrun, deepspeed and accelerate launch",
                    words.front()));
  }
  if (launch.launcher == Launcher::trainers) launch.launcher = Launcher::python;
  // These are the default trainer's scripts, and common names, so the settings still have to be that trainer's.
  if (words.front().ends_with("src/train.py") || words.front().ends_with("src/train_bash.py")) return {.arguments = 1};
  launch.script = words.front();
  return {.arguments = 1, .config_flag = "config"};
}

// LLaMA-Factory's hparams/parser.py, read_args, takes a config and `key=value`, or else only flags. TRL's
// scripts/utils.py, TrlParser.parse_args_and_config, takes flags, one of which names the config.
void read_arguments(std::span<const std::string> words, const Program& program, Request& request) {
  const std::vector<Flag> flags = as_flags(words);
  Launch& launch = request.launch;
  Words& overrides = request.pasted_overrides = flags.front().values;
  const bool has_config =
      !overrides.empty() && is_config(overrides.front()) && overrides.front().find('=') == std::string::npos;
  if (has_config) {
    take_config(overrides.front(), request);
    overrides.erase(overrides.begin());
  }
  const bool takes_overrides = !launch.is_pasted || (!program.takes_flags_after_config && !request.config.empty() &&
                                                     (program.config_flag.empty() || has_config));
  for (const std::string& word : overrides) {
    if (word.find('=') == std::string::npos || !takes_overrides) refuse_stray(word, "");
  }
  const bool stands_alone = has_config && launch.is_pasted && !program.takes_flags_after_config;
  if (stands_alone && !program.config_flag.empty() && launch.script.empty()) {
    refuse_stray(flags.front().values.front(), "");
  }
  if (stands_alone && flags.size() > 1) {
    throw InputError(
        fmt::format("--{0}: after a config file the trainer takes no flags; write {0}=VALUE", flags[1].name));
  }
  launch.has_config = has_config;
  launch.has_spaces = std::ranges::any_of(
      words, [](const std::string& word) { return word.empty() || word.find_first_of(" \t\n") != std::string::npos; });
  launch.has_overrides = !overrides.empty();

  Document names;
  for (const Flag& flag : std::span(flags).subspan(1)) {
    if (flag.name != program.config_flag) names.set(flag.name, true);
  }
  const KeyTable& keys = likeliest_trainer(request.trainer, names).keys();
  for (const Flag& flag : std::span(flags).subspan(1)) {
    if (flag.name != program.config_flag) {
      if (launch.script.empty()) refuse_bare_flag(flag, keys);  // A script of one's own has its own parser.
      overrides.push_back(as_override(flag, keys));
    } else if (flag.values.size() == 1) {
      take_config(flag.values.front(), request);
    } else {
      throw InputError(fmt::format("--{}: name one config file", flag.name));
    }
  }
}

}  // namespace

void take_config(const std::string& path, Request& request) {
  if (!request.config.empty()) throw InputError(path + ": a second config; keep one");
  request.config = std::filesystem::path(request.launch.folder) / path;
}

void add_pasted_command(const std::vector<std::string>& words, const Host& host, Request& request) {
  const ShellCommand shell = read_shell_line(words, host.variable("HOME"));
  const LauncherCall call = read_launcher(shell.words);
  Launch& launch = request.launch;
  launch = {.launcher = call.launcher,
            .passes_local_rank = call.passes_local_rank,
            .folder = shell.folder,
            .unknown_variables = shell.unknown_variables};
  const Program program = find_program(call, request);
  request.command = program.command;
  const std::span arguments = std::span(call.program).subspan(program.arguments);
  if (program.read_arguments) {
    program.read_arguments(arguments, request);
  } else {
    read_arguments(arguments, program, request);
  }

  Environment environment = read_environment(request.environment);
  for (const auto& [name, value] : environment) std::erase(launch.unknown_variables, name);
  environment.insert(shell.environment.begin(), shell.environment.end());
  LauncherCall launcher = call;
  if (program.launcher) {
    for (const std::string& name : launch.unknown_variables) environment[name] = '$' + name;
    Words started = program.launcher(request, environment, host);
    for (const std::string& name : launch.unknown_variables) environment.erase(name);
    started.push_back(call.program.front());
    launcher = read_launcher(started);
    launch.launcher = launcher.launcher;
  }
  launcher.launcher = launch.launcher;
  count_ranks(launcher, program.reads_node_variables, environment, request);
  request.environment.clear();
  for (const auto& [name, value] : environment) request.environment.push_back(fmt::format("{}={}", name, value));
}

}  // namespace memplan
