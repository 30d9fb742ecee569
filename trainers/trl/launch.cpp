#include "trainers/trl/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "trainers/common/launch_files.hpp"
#include "trainers/common/launch_script.hpp"
#include "trainers/trl/keys.hpp"
#include "trainers/trl/release.hpp"

namespace memplan::trl {
namespace {

Program running(const std::string& command, const char* suffix, std::size_t arguments) {
  if (std::ranges::count(kCommands, command) == 0) {
    throw InputError(fmt::format("trl {}: only `trl sft`, `dpo`, `kto` and `reward` are modelled", command));
  }
  return {.arguments = arguments, .command = command + suffix, .config_flag = "config", .is_launcher = *suffix == '\0'};
}

}  // namespace

std::optional<Program> find_cli(std::span<const std::string> words) {
  const std::filesystem::path program(words.front());
  if (program.filename() == "trl" || words.front().ends_with("trl/cli.py")) {
    return running(words.size() > 1 ? words[1] : "", "", 2);
  }
  const std::string folder = program.parent_path().string();
  if (folder.ends_with("trl/scripts") || folder.ends_with("trl/commands/scripts")) {
    return running(program.stem(), ".py", 1);
  }
  return std::nullopt;
}

std::string take_launcher_keys(Document& train, Request& request) {
  const Document given = train;
  const Fields keys(given);
  std::string found;
  for (const std::string& key : keys.keys()) {
    if (!train_keys().treats_as(key, "launcher")) continue;
    found = key;
    train.erase(key);
  }
  if (keys.has("nproc_per_node")) {
    const Count nodes = keys.count("nnodes", 1, {1, kMostRanks});
    const Count ranks = nodes * keys.count("nproc_per_node", 1, {1, kMostRanks});
    request.accelerate_flags.push_back(fmt::format("num_machines={}", nodes));
    request.accelerate_flags.push_back(fmt::format("num_processes={}", ranks));
  } else if (keys.has("nnodes")) {
    keys.fail("nnodes", "write nproc_per_node too, so that the devices can be counted");
  }
  if (request.accelerate.empty()) request.accelerate = keys.text("accelerate_config");
  for (const char* key : {"num_processes", "num_machines"}) {
    if (keys.has(key)) {
      request.accelerate_flags.push_back(fmt::format("{}={}", key, keys.count(key, 1, {1, kMostRanks})));
    }
  }
  return found;
}

// trl/accelerate_configs/, as far as memory depends on them.
std::optional<Document> stock_accelerate(const std::string& name) {
  Json config = {{"distributed_type", "MULTI_GPU"}, {"mixed_precision", "bf16"}, {"num_processes", 8}};
  if (name == "single_gpu") {
    config.update({{"distributed_type", "NO"}, {"num_processes", 1}});
  } else if (name == "zero1" || name == "zero2" || name == "zero3") {
    config["distributed_type"] = "DEEPSPEED";
    config["deepspeed_config"] = {{"zero_stage", name.back() - '0'}, {"zero3_save_16bit_model", name == "zero3"}};
  } else if (name == "fsdp1" || name == "fsdp2") {
    config["distributed_type"] = "FSDP";
    config["fsdp_config"] = {{"fsdp_version", name.back() - '0'},
                             {"fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"},
                             {"fsdp_state_dict_type", "FULL_STATE_DICT"}};
    if (name == "fsdp1") {
      config["fsdp_config"].update({{"fsdp_backward_prefetch", "BACKWARD_PRE"}, {"fsdp_forward_prefetch", true}});
    }
  } else if (name != "multi_gpu") {
    return std::nullopt;
  }
  return Document(config, name);
}

// Older commands drop accelerate's arguments, so the script goes to accelerate itself. That always gets a config, since
// it would otherwise take the user's default one.
std::vector<OutputFile> files_of(Sources sources, const std::string& folder, const Host& host) {
  const Cluster& cluster = sources.hardware;
  if (!sources.accelerate) {
    const bool is_distributed = cluster.ranks > 1 || sources.deepspeed;
    const char* kind = !is_distributed ? "NO" : cluster.device.platform == Platform::cuda ? "MULTI_GPU" : "MULTI_NPU";
    sources.accelerate =
        Document({{"compute_environment", "LOCAL_MACHINE"}, {"distributed_type", kind}}, "accelerate.yaml");
  }
  const Release release(sources);
  const char* package = release.since({0, 13}) ? " -m trl.scripts." : " -m trl.commands.scripts.";
  // `sft` got the name that the other commands always had only in 0.16.
  if (release.is("sft") && !release.since({0, 16})) sources.train.rename("max_length", "max_seq_length");
  std::string script = script_preamble(sources, {}) + accelerate_command(cluster) + package + sources.command +
                       R"( --config "$here/train.yaml")";
  // The folder then still works once it has been copied to another machine.
  if (sources.deepspeed) script += R"( --deepspeed "$here/ds_config.json")";
  return plan_folder(sources, train_keys(), script + " \"$@\"\n", folder, host);
}

}  // namespace memplan::trl
