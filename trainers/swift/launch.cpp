#include "trainers/swift/launch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>

#include "support/text.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/common/launch_script.hpp"
#include "trainers/common/shell.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/swift/back_ends.hpp"
#include "trainers/swift/keys.hpp"
#include "trainers/swift/media.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

// utils/env.py, is_mp: a rank that has two devices or more to itself spreads its model over them.
void refuse_device_map(const Environment& environment) {
  const auto ranks = environment.find("NPROC_PER_NODE");
  const double per_node = ranks == environment.end() ? 1 : parse_number(ranks->second).value_or(0);
  if (per_node < 1 || is_enabled(environment, "SWIFT_SINGLE_DEVICE_MODE")) return;
  for (const auto& [name, list] : environment) {
    if (!name.ends_with("_VISIBLE_DEVICES") || list.find('$') != std::string::npos) continue;
    std::vector<std::string> devices = split(list, ',');
    std::erase(devices, "");
    if (static_cast<double>(devices.size()) <= per_node) continue;
    throw InputError(fmt::format(
        "{}={}: with fewer ranks than devices, ms-swift spreads each model over several (device_map), which "
        "is not modelled; NPROC_PER_NODE={} starts a rank on each",
        name, list, devices.size()));
  }
}

Program running(const std::string& command, std::size_t arguments) {
  if (command != "sft" && command != "pt" && command != "rlhf") {
    throw InputError(fmt::format("swift {:.40}: only `swift sft`, `swift pt` and `swift rlhf` are modelled", command));
  }
  return {.arguments = arguments, .command = command};
}

std::string as_word(const Json& value) {
  return shell_quoted(value.is_string() ? value.get<std::string>()
                                        : value.dump(-1, ' ', false, Json::error_handler_t::replace));
}

// Only `swift` itself reads a config, and only in newer releases.
std::string command_for(const Sources& sources) {
  const std::string deepspeed = sources.deepspeed ? R"( --deepspeed "$here/ds_config.json")" : "";
  if (!sources.accelerate && Release(sources.stack).takes_config_first()) {
    return fmt::format(R"(exec swift {} "$here/train.yaml"{})", sources.command, deepspeed);
  }
  Document train = sources.train;
  train.erase("deepspeed");
  train.erase("ENV");
  const std::string program =
      sources.accelerate ? accelerate_command(sources.hardware) + " -m swift.cli." : "exec swift ";
  return "# Started in this way, ms-swift reads no config, so the settings of train.yaml follow as flags.\n" + program +
         sources.command + deepspeed + as_flags(train, train_keys(), sources.stack);
}

}  // namespace

std::vector<std::string> started_launcher(const Request& request, Environment& environment, const Host& host) {
  if (!request.config.empty()) {
    const Document config = Document::read(host, request.config);
    const Fields variables = Fields(config).section("ENV");
    for (const std::string& name : variables.keys()) environment.emplace(name, variables.text(name));
  }
  const bool has_ranks = environment.contains("NPROC_PER_NODE") || environment.contains("NNODES");
  if (!request.counts_devices) refuse_device_map(environment);
  if (!has_ranks && (!request.counts_devices || request.devices == 1)) return {"python"};
  std::vector<std::string> words = {"torchrun"};
  for (const char* name : {"NPROC_PER_NODE", "NNODES"}) {
    if (environment.contains(name)) words.insert(words.end(), {"--" + lowercase(name), environment.at(name)});
  }
  return words;
}

std::optional<Program> find_cli(std::span<const std::string> words) {
  const std::filesystem::path path(words.front());
  if (path.filename() != "swift" && !words.front().ends_with("swift/cli/main.py")) {
    const bool is_script = path.parent_path().string().ends_with("swift/cli");
    return is_script ? std::optional(running(path.stem(), 1)) : std::nullopt;
  }
  Program program = running(words.size() > 1 ? words[1] : "", 2);
  program.config_flag = "config";
  program.is_launcher = program.takes_flags_after_config = true;
  program.launcher = &started_launcher;
  return program;
}

std::string choice_of_ranks(const Sources& sources) {
  const Cluster& cluster = sources.hardware;
  if (!is_distributed(sources) && !sources.deepspeed && !Fields(sources.train).is_active("fsdp")) return "";
  std::vector<Count> devices(cluster.ranks_per_node());
  std::iota(devices.begin(), devices.end(), 0);
  const char* variable =
      cluster.device.platform == Platform::cuda ? "CUDA_VISIBLE_DEVICES" : "ASCEND_RT_VISIBLE_DEVICES";
  std::string more;
  for (Count i = 0; i < cluster.ranks_per_node(); ++i) more += "*,";
  std::string text = fmt::format(R"sh(export {0}="${{{0}:-{1}}}"
case ${0} in {2}*) # ms-swift would spread each rank's model over the spare devices.
  echo "{0} must list {3} devices" >&2 && exit 1 ;;
esac
)sh",
                                 variable, fmt::join(devices, ","), more, devices.size());
  if (!sources.accelerate) text += fmt::format("export NPROC_PER_NODE={} NNODES={}\n", devices.size(), cluster.nodes);
  return text;
}

std::string as_flags(const Document& train, const KeyTable& keys, const Stack& stack) {
  Document named = train;
  for (const auto& [old_name, name] : keys.renamed()) {
    if (!stack_takes(stack, keys, name)) named.rename(name, old_name);
  }
  std::string text;
  for (const auto& [key, value] : named.root().items()) {
    if (value.is_null()) continue;
    text += " \\\n  " + shell_quoted("--" + key);
    for (const Json& part : value.is_array() ? value : Json::array({value})) text += ' ' + as_word(part);
  }
  return text;
}

std::vector<OutputFile> files_of(const Sources& sources, const std::string& folder, const Host& host) {
  std::vector<std::string> variables = {"NPROC_PER_NODE", "NNODES"};
  std::ranges::copy_if(own_variables(), std::back_inserter(variables),
                       [](const auto& name) { return name != "USE_HF"; });
  const std::string script = script_preamble(sources, variables) + choice_of_ranks(sources) + command_for(sources);
  return plan_folder(sources, train_keys(), script + " \"$@\"\n", folder, host);
}

}  // namespace memplan::swift
