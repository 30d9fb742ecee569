#include "trainers/transformers/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/fields.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/common/launch_script.hpp"
#include "trainers/common/shell.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/transformers/keys.hpp"

namespace memplan::own_script {
namespace {

// The user's own spelling, unless these versions take only another.
std::string spelling_of(const std::string& key, const Sources& sources) {
  for (const auto& [other, name] : train_keys().renamed()) {
    const bool is_wanted =
        std::ranges::count(sources.old_names, other) > 0 || !stack_takes(sources.stack, train_keys(), key);
    if (name == key && is_wanted && stack_takes(sources.stack, train_keys(), other)) return other;
  }
  return key;
}

std::string as_text(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  return value.is_string() ? value.get<std::string>() : value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// As HfArgumentParser takes it: a list is a word for each entry, and a section is JSON.
std::string as_flag(const std::string& key, const Json& value) {
  if (value.is_null() || (value.is_array() && value.empty())) return "";
  std::string text = " \\\n  --" + key;
  // From transformers 5.10 on, `--fsdp True` would name a strategy.
  if (key == "fsdp" && value.is_boolean()) return value.get<bool>() ? text : "";
  if (key == "fsdp" && value.is_array()) {
    std::string words;
    for (const Json& entry : value) words += (words.empty() ? "" : " ") + as_text(entry);
    return text + ' ' + shell_quoted(words);
  }
  for (const Json& entry : value.is_array() ? value : Json::array({value})) text += ' ' + shell_quoted(as_text(entry));
  return text;
}

std::string flags_of(const Sources& sources) {
  std::string text;
  for (const auto& [key, value] : sources.train.root().items()) {
    if (is_flag(sources, key) && key != "deepspeed") text += as_flag(spelling_of(key, sources), value);
  }
  for (const auto& [key, value] : sources.others.at(kPassed).root().items()) text += as_flag(key, value);
  return sources.deepspeed ? text + " \\\n  --deepspeed \"$here/ds_config.json\"" : text;
}

std::string note_on_code(const Sources& sources) {
  std::string text;
  for (const auto& [key, value] : sources.train.root().items()) {
    if (is_flag(sources, key) || train_keys().treats_as(key, "option")) continue;
    text += fmt::format("#   {}: {}\n", key, value.dump(-1, ' ', true, Json::error_handler_t::replace));
  }
  return text.empty()
             ? ""
             : "# The script gets no flags for these. The plan holds only if its code does as they say:\n" + text;
}

}  // namespace

std::string script_of(const Sources& sources) { return Fields(sources.train).text("script", sources.launch.script); }

// accelerate always gets a config, since it would otherwise take the user's default one.
std::vector<OutputFile> files_of(Sources sources, const std::string& folder, const Host& host) {
  const Cluster& cluster = sources.hardware;
  if (!sources.accelerate) {
    const bool is_distributed = cluster.ranks > 1 || sources.deepspeed;
    const char* kind = !is_distributed ? "NO" : cluster.device.platform == Platform::cuda ? "MULTI_GPU" : "MULTI_NPU";
    sources.accelerate =
        Document({{"compute_environment", "LOCAL_MACHINE"}, {"distributed_type", kind}}, "accelerate.yaml");
  }
  const std::string script = script_of(sources);
  const std::string text =
      script_preamble(sources, {}) + note_on_code(sources) + accelerate_command(cluster) + ' ' +
      (script.empty() ? R"("${SCRIPT:?set it to the path of your script}")" : shell_quoted(script)) +
      flags_of(sources) + " \"$@\"\n";
  return plan_folder(sources, train_keys(), text, folder, host);
}

}  // namespace memplan::own_script
