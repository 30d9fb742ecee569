#include "trainers/common/pasted_command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <span>

#include "support/secrets.hpp"
#include "support/text.hpp"
#include "trainers/common/argument_types.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/foreign.hpp"
#include "trainers/common/launchers.hpp"
#include "trainers/common/script_job.hpp"
#include "trainers/common/shell.hpp"
#include "trainers/common/shell_arithmetic.hpp"
#include "trainers/common/shell_files.hpp"
#include "trainers/common/shell_syntax.hpp"
#include "trainers/common/shell_text.hpp"
#include "trainers/common/transformers_trainer.hpp"
#include "trainers/common/written_files.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

using Words = std::vector<std::string>;

struct Flag {
  std::string name;
  Words values;
};

[[noreturn]] void refuse_stray(const std::string& word, const std::string& after) {
  throw InputError(fmt::format("{:.60}{}: no option takes this word", shown_value(after, word),
                               after.empty() ? "" : ", after --" + after));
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
    if (!takes_several) refuse_stray(more, flag.name);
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

[[noreturn]] void refuse_program(const Words& words) {
  const std::string& name = words.front();
  const std::string& script = is_among(name, "bash sh sbatch") && words.size() > 1 ? words[1] : name;
  if (!is_known(script)) refuse_unknown(script, "");
  if (has_script_ending(script)) throw InputError(script + ": no such script; correct the path");
  Words names;
  for (const TransformersTrainer* trainer : trainers()) names.push_back(trainer->name());
  throw InputError(fmt::format(
      "`{:.60}` is not a trainer or a launcher that memplan reads; it reads the commands of {}, and python, "
      "torchrun, deepspeed and accelerate launch",
      name, fmt::join(names, ", ")));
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
      throw InputError(fmt::format("--trainer {}: the command starts {}; keep one", request.trainer, trainer->id()));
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
  if (!words.front().ends_with(".py")) refuse_program(words);
  if (launch.launcher == Launcher::trainers) launch.launcher = Launcher::python;
  // These are the default trainer's scripts, and common names, so the settings still have to be that trainer's.
  if (words.front().ends_with("src/train.py") || words.front().ends_with("src/train_bash.py")) return {.arguments = 1};
  launch.script = as_written(words.front());
  return {.arguments = 1, .config_flag = "config"};
}

// LLaMA-Factory's hparams/parser.py, read_args, takes a config and `key=value`, or else only flags. TRL's
// scripts/utils.py, TrlParser.parse_args_and_config, takes flags, one of which names the config.
void read_arguments(std::span<const std::string> words, const Program& program, const KeyTable& keys,
                    Request& request) {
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

// A script is often run from another folder than memplan is.
void look_beside_script(std::string& path, const ShellCommand& job, const Host& host) {
  if (path.empty() || job.script.empty() || host.exists(path)) return;
  const std::string beside = std::filesystem::path(job.script).parent_path() / path;
  if (host.exists(beside)) path = beside;
}

void add_variables_and_ranks(const ShellCommand& job, LauncherCall call, const Program& program, const Host& host,
                             Request& request) {
  Launch& launch = request.launch;
  Environment environment = read_environment(request.environment);
  for (const auto& [name, value] : job.environment) {
    if (environment.emplace(name, as_written(value)).second && !is_known(value)) {
      launch.unknown_variables.push_back(name);
    }
  }
  if (program.launcher) {
    Words started = program.launcher(request, environment, host);
    started.push_back(call.program.front());
    call = read_launcher(started);
    launch.launcher = call.launcher;
  }
  for (const std::string& name : launch.unknown_variables) environment.erase(name);
  for (auto& [name, value] : call.options) value = as_written(value);
  call.launcher = launch.launcher;
  count_ranks(call, program.reads_node_variables, environment, request);
  request.environment.clear();
  for (const auto& [name, value] : environment) request.environment.push_back(fmt::format("{}={}", name, value));
}

void add_command(const ShellCommand& job, const Host& host, Request& request) {
  refuse_foreign_program(job.words, job.environment);
  const LauncherCall call = read_launcher(job.words);
  request.launch.launcher = call.launcher;
  request.launch.passes_local_rank = call.passes_local_rank;
  const Program program = find_program(call, request);
  request.command = program.command;

  const std::span written = std::span(call.program).subspan(program.arguments);
  Document names;
  for (const std::string& word : written) {
    std::string name = word.substr(0, word.find('='));
    std::ranges::replace(name, '-', '_');
    if (word.starts_with("--") && name != "__" + program.config_flag) names.set(name.substr(2), true);
  }
  const TransformersTrainer& trainer = likeliest_trainer(request.trainer, names, request.command);
  const Words arguments = settled_arguments(written, trainer, request);
  if (program.read_arguments) {
    program.read_arguments(arguments, request);
  } else {
    read_arguments(arguments, program, trainer.keys(), request);
  }
  request.launch.has_spaces &= !job.has_link;
  look_beside_script(request.config, job, host);
  add_variables_and_ranks(job, call, program, host, request);
  look_beside_script(request.accelerate, job, host);
}

}  // namespace

void take_config(const std::string& path, Request& request) {
  if (!request.config.empty()) throw InputError(path + ": a second config; keep one");
  request.config = std::filesystem::path(request.launch.folder) / path;
}

void add_pasted_command(const std::vector<std::string>& words, const Host& host, Request& request) {
  std::string text = as_shell_text(words);
  const std::size_t colon = request.config.rfind(':');
  const auto line = colon == std::string::npos ? std::nullopt : as_integer(request.config.substr(colon + 1));
  const std::string script = request.config.substr(0, line ? colon : std::string::npos);
  const bool is_script = !script.empty() && is_shell_script(script, host);
  if (is_script) {
    open_file(host, script);
    request.config.clear();
    text = "bash " + shell_quoted(script);
    for (const std::string& word : words) text += ' ' + shell_quoted(word);
  }
  ShellReading reading = read_shell(text, read_environment(request.environment), host);
  const ShellCommand job = find_job(reading, is_script ? line.value_or(0) : 0);
  request.launch = {.folder = job.folder,
                    .shell_scripts = reading.scripts,
                    .assumptions = reading.assumptions,
                    .written = job.written};
  try {
    add_command(job, WithWrittenFiles(host, job.written), request);
  } catch (const InputError& error) {
    if (job.script.empty()) throw;
    throw InputError(fmt::format("{}: {}", job.place(), error.what()));
  }
}

}  // namespace memplan
