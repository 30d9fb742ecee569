#include "trainers/swift/megatron/launch.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "trainers/common/launch_files.hpp"
#include "trainers/common/launch_script.hpp"
#include "trainers/swift/launch.hpp"
#include "trainers/swift/media.hpp"
#include "trainers/swift/megatron/keys.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift::megatron {
namespace {

Program running(const std::string& command, std::size_t arguments) {
  if (command != "sft" && command != "pt") {
    throw InputError(fmt::format("megatron {:.40}: only `megatron sft` and `megatron pt` are modelled", command));
  }
  return {.arguments = arguments, .command = std::string(kProgram) + command};
}

// Unlike `swift`, it leaves spare devices idle.
std::vector<std::string> launcher(Request request, Environment& environment, const Host& host) {
  request.counts_devices = true;
  return started_launcher(request, environment, host);
}

std::string arguments_for(const Sources& sources) {
  if (Release(sources.stack).takes_config_first()) return R"( "$here/train.yaml")";
  Document train = sources.train;
  train.erase("ENV");
  return as_flags(train, train_keys(), sources.stack);
}

}  // namespace

std::optional<Program> find_cli(std::span<const std::string> words) {
  const std::filesystem::path path(words.front());
  if (path.filename() != "megatron" && !words.front().ends_with("cli/_megatron/main.py")) {
    const bool is_script = path.parent_path().string().ends_with("swift/cli/_megatron");
    return is_script ? std::optional(running(path.stem(), 1)) : std::nullopt;
  }
  Program program = running(words.size() > 1 ? words[1] : "", 2);
  program.config_flag = "config";
  program.is_launcher = program.takes_flags_after_config = true;
  program.launcher = &launcher;
  return program;
}

std::vector<OutputFile> files_of(const Sources& sources, const std::string& folder, const Host& host) {
  const Cluster& cluster = sources.hardware;
  std::vector<std::string> variables = own_variables();
  std::erase(variables, "USE_HF");
  // An older release reads no config, so the script itself has to set the variables of `ENV`.
  Sources launched = sources;
  const Fields section = Fields(sources.train).section("ENV");
  for (const std::string& name : section.keys()) launched.environment.emplace(name, section.text(name));
  launched.environment["NPROC_PER_NODE"] = std::to_string(cluster.ranks_per_node());
  launched.environment["NNODES"] = std::to_string(cluster.nodes);

  std::string script = script_preamble(launched, variables);
  if (cluster.device.platform == Platform::ascend) {
    script += "# An NPU also needs the MindSpeed that goes with megatron-core, which is not on PyPI.\n";
  }
  script += "exec " + sources.command + arguments_for(sources) + " \"$@\"\n";
  return plan_folder(sources, train_keys(), script, folder, host);
}

}  // namespace memplan::swift::megatron
