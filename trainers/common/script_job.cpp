#include "trainers/common/script_job.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "support/text.hpp"
#include "trainers/common/foreign.hpp"
#include "trainers/common/launchers.hpp"
#include "trainers/common/shell_files.hpp"
#include "trainers/common/shell_syntax.hpp"
#include "trainers/common/shell_text.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

// What trainers and scripts do beside training, as it stands in a verb or in a file's name.
constexpr const char* kOtherWork =
    "infer eval export merge convert deploy rollout serve sample chat app api web preprocess prepare tokenize quantize "
    "fetch download upload env version test predict generate";

bool has_any(const std::string& name, std::string_view parts) {
  return std::ranges::any_of(split(parts, ' '), [&](const auto& part) { return name.find(part) != std::string::npos; });
}

// Of `--key`, `--key=value` or `key=value`; empty for any other word.
std::string key_in(const std::string& word) {
  const bool is_flag = word.starts_with("--");
  std::string key = word.substr(0, word.find('=')).substr(is_flag ? 2 : 0);
  std::ranges::replace(key, '-', '_');
  return (is_flag || word.find('=') != std::string::npos) && is_variable_name(key.substr(0, key.find('.'))) &&
                 is_known(key)
             ? key
             : "";
}

enum class Role { other, may_train, trains };

Role role_of(const Words& words) try {
  const bool has_training_flag = std::ranges::any_of(words, [](const std::string& word) {
    return word.starts_with("--") &&
           is_among(key_in(word),
                    "learning_rate lr per_device_train_batch_size num_train_epochs gradient_accumulation_steps");
  });
  if (has_training_flag || (words.front() == "ray" && std::ranges::count(words, "submit") > 0)) return Role::trains;
  const LauncherCall call = read_launcher(words);
  const std::string& program = call.program.front();
  const bool is_script = program.ends_with(".py");
  const bool has_verb =
      (!is_script || program.ends_with("cli.py") || program.ends_with("main.py")) && call.program.size() > 1;
  const std::string work = has_verb ? call.program[1] : fs::path(program).stem().string();
  const auto is_own = [&](const auto* trainer) {
    try {
      return trainer->find_program(call.program).has_value();
    } catch (const InputError&) {
      return true;
    }
  };
  const bool is_trainer = !foreign_owner(program).empty() || std::ranges::any_of(trainers(), is_own);
  const bool is_named_so = is_script && has_any(work, "train finetun sft dpo");
  if ((is_trainer || is_named_so || call.launcher > Launcher::python) && !has_any(work, kOtherWork)) {
    return Role::trains;
  }
  const bool is_missing_script = is_among(program, "bash sh sbatch") || has_script_ending(program);
  return is_trainer || is_script || is_missing_script || !is_known(program) ? Role::may_train : Role::other;
} catch (const InputError&) {
  // `python -c` is among the launchers' options that are not read.
  const bool is_python = fs::path(words.front()).filename().string().starts_with("python");
  return is_python && !has_any(fmt::format("{}", fmt::join(words, " ")), "torch.distributed accelerate.commands")
             ? Role::other
             : Role::trains;
}

// Without the flags that change the memory under no trainer.
ShellCommand essence_of(ShellCommand command) {
  bool is_harmless = false;
  std::erase_if(command.words, [&](const std::string& word) {
    if (const std::string key = key_in(word); !key.empty()) {
      is_harmless = is_among(key, "master_port main_process_port lr") ||
                    (std::ranges::any_of(trainers(), [&](const auto* one) { return one->keys().knows(key); }) &&
                     std::ranges::none_of(trainers(), [&](const auto* one) { return one->keys().moves_memory(key); }));
      return is_harmless;
    }
    return std::exchange(is_harmless, false);
  });
  std::erase_if(command.environment, [](const auto& variable) { return has_any(variable.first, "MASTER_ WANDB_"); });
  std::erase_if(command.written,
                [](const auto& file) { return !has_any(fs::path(file.first).extension(), "json yaml yml"); });
  return command;
}

void refuse_several(const std::vector<ShellCommand>& jobs) {
  const ShellCommand first = essence_of(jobs.front());
  for (const ShellCommand& job : jobs) {
    const ShellCommand other = essence_of(job);
    if (other.words == first.words && other.environment == first.environment && other.written == first.written) {
      continue;
    }
    if (job.script.empty()) {
      throw InputError("the command after --: a second command trains with other settings; give one at a time");
    }
    if (job.place() != first.place()) {
      throw InputError(fmt::format(
          "{0} and {1}: two training commands with different settings may run; name one, as in `memplan check {0}`",
          first.place(), job.place()));
    }
    const auto word = std::ranges::mismatch(first.words, other.words).in1;
    const std::string key = word == first.words.begin() || word == first.words.end() ? "" : key_in(word[-1]);
    throw InputError(fmt::format("{}: this command runs several times, with different {}; keep one run", job.place(),
                                 key.empty() ? "settings" : "values of --" + key));
  }
}

// A line of flags that the shell takes for a command has been cut off from the command before it.
void refuse_loose_line(const ShellCommand& command) {
  const std::string& first = command.words.front();
  if (!first.starts_with('-') && (first.find('#') == std::string::npos || !is_known(first))) return;
  throw InputError(
      fmt::format("{}: `{:.40}` starts a second command, so the job would not get it; end each of the job's lines with "
                  "a backslash, and put no comment or empty line among them",
                  command.place(), first.substr(0, first.find('='))));
}

bool is_all_unknown(const std::string& word) { return first_unknown(word) == word; }

}  // namespace

ShellCommand find_job(ShellReading& reading, std::size_t line) {
  std::vector<ShellCommand>& commands = reading.commands;
  if (commands.size() == 1 && commands.front().script.empty() && reading.scripts.empty()) return commands.front();
  std::erase_if(commands, [](const ShellCommand& command) { return command.words.empty(); });
  std::vector<ShellCommand> jobs;
  for (const Role role : {Role::trains, Role::may_train}) {
    if (!jobs.empty()) break;
    for (auto command = commands.begin(); command != commands.end(); ++command) {
      if ((line > 0 && command->line != line) || role_of(command->words) != role) continue;
      if (command != commands.begin() || !command->script.empty()) refuse_loose_line(*command);
      if (command + 1 != commands.end()) refuse_loose_line(command[1]);
      if (role == Role::trains || jobs.empty()) jobs.push_back(*command);
    }
  }
  if (jobs.empty() && reading.scripts.empty() && !commands.empty()) return commands.front();
  if (jobs.empty()) {
    throw InputError(fmt::format("{}: no training command {}",
                                 reading.scripts.empty() ? "the command after --" : reading.scripts.front(),
                                 line > 0 ? fmt::format("starts on line {}", line) : "is reached in it"));
  }
  refuse_several(jobs);
  if (jobs.back().words != jobs.front().words) {
    reading.assumptions.push_back(jobs.front().place() +
                                  ": several runs need the same memory, and this is the first of them");
  }
  return jobs.front();
}

void refuse_unknown(const std::string& word, const std::string& setting) {
  const std::string part = as_written(first_unknown(word));
  const std::string name = part.substr(1);
  const std::string remedy = is_variable_name(name) ? fmt::format(", or give it with --env {}=VALUE", name)
                             : name.find_first_not_of("0123456789") == std::string::npos
                                 ? ", or give the script's arguments after --"
                                 : "";
  throw InputError(fmt::format("{}only your shell could tell what {:.60} holds; write it out{}",
                               setting.empty() ? "" : setting + ": ", part, remedy));
}

std::vector<std::string> settled_arguments(std::span<const std::string> words, const TransformersTrainer& trainer,
                                           Request& request) {
  const KeyTable& keys = trainer.keys();
  Words settled;
  std::string flag;
  std::size_t values = 0;  // of that flag, before this word
  for (const std::string& word : words) {
    const bool is_setting = word.starts_with("--") || (flag.empty() && !key_in(word).empty());
    const std::string key = is_setting ? key_in(word) : flag;
    if (word.starts_with("--")) flag = key;
    const bool is_first_value = !is_setting && values++ == 0;
    if (is_setting) values = word.find('=') == std::string::npos ? 0 : 1;
    settled.push_back(as_written(word));
    if (is_known(word)) continue;

    const auto type = keys.arguments(key).empty() ? Argument::Type::any : keys.arguments(key).back().type;
    const bool is_replaced =
        std::ranges::any_of(request.overrides, [&](const auto& own) { return key_in(own) == key; });
    // Such a word may hold any number of further flags.
    if (key.empty() || (is_all_unknown(word) && (!is_first_value || (type == Argument::Type::flag && !is_replaced)))) {
      refuse_unknown(word, is_first_value ? key : "");
    }
    const bool names_model = key == trainer.key_of(Setting::model) && is_known(word.substr(word.rfind('/') + 1));
    const bool matters =
        (keys.moves_memory(key.substr(0, key.find('.'))) && !key.ends_with("dataset") && !names_model) ||
        key == "config";
    if (matters && !is_replaced) refuse_unknown(word, key);
    if (!is_replaced && type != Argument::Type::whole && type != Argument::Type::number) continue;
    settled.resize(settled.size() - (is_first_value ? 2 : 1));
    if (!is_replaced) {
      request.launch.assumptions.push_back(fmt::format(
          "{} is left out, since only your shell could tell what {:.60} holds", key, as_written(first_unknown(word))));
    }
  }
  return settled;
}

}  // namespace memplan
