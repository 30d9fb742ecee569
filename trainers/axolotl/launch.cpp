#include "trainers/axolotl/launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "support/secrets.hpp"
#include "support/text.hpp"
#include "trainers/axolotl/config.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/common/launch_script.hpp"

namespace memplan::axolotl {
namespace {

using Words = std::vector<std::string>;

struct Arguments {
  Words configs;
  Words overrides;
  std::string launcher = "accelerate";
  Words for_launcher;
};

// click and Fire both take `--key=value`, `--key value`, and a switch alone or after `no`.
void add_option(std::string name, const std::optional<std::string>& value, Arguments& found) {
  std::ranges::replace(name, '-', '_');
  const bool is_negated = !value && name.starts_with("no") && !train_keys().knows(name);
  if (is_negated) name.erase(0, name.starts_with("no_") ? 3 : 2);
  const std::string text = value.value_or(is_negated ? "false" : "true");
  if (name == "sweep" || name == "cloud") {
    throw InputError(fmt::format("--{}: not modelled; give the config of one job that runs on these devices", name));
  }
  if (name == "launcher" || name == "accelerate") {
    found.launcher = name == "launcher" ? text : is_negated ? "python" : "accelerate";
  } else if (name == "num_processes" || name == "main_process_port") {
    found.for_launcher.insert(found.for_launcher.end(), {"--" + name, text});
  } else {
    if (const std::size_t joint = name.find("__"); joint != std::string::npos) name.replace(joint, 2, ".");
    found.overrides.push_back(name + '=' + (text == "None" ? "null" : text));
  }
}

// It mirrors cli/main.py, train, which hands what follows `--` to the launcher.
Arguments read_words(std::span<const std::string> words) {
  Arguments found;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word == "--") {
      std::ranges::copy(words.subspan(i + 1), std::back_inserter(found.for_launcher));
      break;
    }
    const auto is_config = [](const std::string& text) { return text.ends_with(".yml") || text.ends_with(".yaml"); };
    if (!word.starts_with("--")) {
      found.configs.push_back(word);
    } else if (const std::size_t sign = word.find('='); sign != std::string::npos) {
      add_option(word.substr(2, sign - 2), word.substr(sign + 1), found);
    } else {
      const bool has_value = i + 1 < words.size() && !words[i + 1].starts_with("--") &&
                             (!found.configs.empty() || !is_config(words[i + 1]));
      add_option(word.substr(2), has_value ? std::optional(words[++i]) : std::nullopt, found);
    }
  }
  return found;
}

void read_arguments(std::span<const std::string> words, Request& request) {
  const Arguments found = read_words(words);
  if (found.configs.size() > 1) {
    throw InputError(fmt::format("the command after --: {:.60}: Axolotl takes one config, and then --key value",
                                 shown_value("", found.configs[1])));
  }
  if (!found.configs.empty()) take_config(found.configs.front(), request);
  request.pasted_overrides = found.overrides;
}

// cli/utils/train.py, launch_training.
Words launcher_of(const Arguments& found) {
  if (found.launcher == "python") return {"python"};
  if (found.launcher != "accelerate" && found.launcher != "torchrun") {
    throw InputError("--launcher: write accelerate, torchrun or python");
  }
  Words words = found.launcher == "torchrun" ? Words{"torchrun"} : Words{"accelerate", "launch"};
  std::ranges::copy(found.for_launcher, std::back_inserter(words));
  return words;
}

}  // namespace

std::optional<Program> find_cli(std::span<const std::string> words) {
  const std::filesystem::path program(words.front());
  const bool is_module = program.parent_path().string().ends_with("axolotl/cli");
  const bool is_cli = program.filename() == "axolotl" || (is_module && program.stem() == "main");
  if (!is_cli && !is_module) return std::nullopt;
  const std::string command = !is_cli ? program.stem().string() : words.size() > 1 ? words[1] : "";
  if (command != "train") throw InputError(fmt::format("axolotl {:.60}: only `axolotl train` is modelled", command));
  Program found{.arguments = is_cli ? 2U : 1U, .command = is_cli ? command : kModule, .is_launcher = is_cli};
  found.read_arguments = &read_arguments;
  if (is_cli) {
    found.launcher = [arguments = Words(words.begin() + 2, words.end())](const Request&, Environment&, const Host&) {
      return launcher_of(read_words(arguments));
    };
  }
  return found;
}

// utils/__init__.py, set_pytorch_cuda_alloc_conf. Only some releases call it from the module too.
void set_own_allocator(bool is_own_command, Sources& sources) {
  const bool is_called = is_own_command ? since(sources, {0, 7}) : since(sources, {0, 8}) && !since(sources, {0, 12});
  const Stack& stack = sources.stack;
  if (!is_called || sources.hardware.device.platform != Platform::cuda || !stack.is_at_least("torch", {2, 2})) return;
  Environment& variables = sources.environment;
  if (variables.contains("PYTORCH_CUDA_ALLOC_CONF")) return;
  if (since(sources, {0, 13, 1}) && stack.is_at_least("torch", {2, 9}) && !variables.contains("PYTORCH_ALLOC_CONF")) {
    variables["PYTORCH_ALLOC_CONF"] = "expandable_segments:True";
  } else {
    variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True,roundup_power2_divisions:16";
  }
}

// As far as memory depends on them. Their folder was called `deepspeed` before 0.4.
std::optional<Document> stock_deepspeed_file(const std::string& path) {
  const std::filesystem::path file(path);
  const std::string name = file.filename();
  const std::string folder = file.parent_path().filename();
  const Words names = split(
      "zero1.json zero2.json zero3.json zero3_bf16.json zero3_bf16_cpuoffload_all.json "
      "zero3_bf16_cpuoffload_params.json",
      ' ');
  if ((folder != "deepspeed_configs" && folder != "deepspeed") || std::ranges::count(names, name) == 0) {
    return std::nullopt;
  }
  const Json automatic = {{"enabled", "auto"}};
  Json config = {{"bf16", automatic}, {"fp16", automatic}, {"gradient_clipping", "auto"}};
  Json zero = {{"stage", name[4] - '0'}, {"overlap_comm", true}};
  if (name == "zero2.json") zero["offload_optimizer"] = {{"device", "cpu"}};
  if (name.starts_with("zero3")) {
    zero.update({{"sub_group_size", 0},
                 {"reduce_bucket_size", "auto"},
                 {"stage3_prefetch_bucket_size", "auto"},
                 {"stage3_param_persistence_threshold", "auto"},
                 {"stage3_max_live_parameters", 0},
                 {"stage3_max_reuse_distance", 0},
                 {"stage3_gather_16bit_weights_on_model_save", true}});
  }
  if (name.starts_with("zero3_bf16")) config = {{"bf16", {{"enabled", true}}}, {"gradient_clipping", "auto"}};
  if (name.starts_with("zero3_bf16_cpuoffload")) {
    config.update({{"zero_force_ds_cpu_optimizer", false}, {"zero_allow_untested_optimizer", true}});
    zero["offload_param"] = {{"device", "cpu"}, {"pin_memory", true}};
    if (name.ends_with("all.json")) zero["offload_optimizer"] = zero["offload_param"];
  }
  config["zero_optimization"] = zero;
  return Document(config, name);
}

// `axolotl train` starts this command itself. accelerate always gets a config, since it would otherwise take the user's
// default one.
std::vector<OutputFile> files_of(Sources sources, const std::string& folder, const Host& host) {
  const Cluster& cluster = sources.hardware;
  const bool is_distributed = cluster.ranks > 1 || sources.deepspeed || Fields(sources.train).is_active("fsdp_config");
  const char* kind = !is_distributed ? "NO" : cluster.device.platform == Platform::cuda ? "MULTI_GPU" : "MULTI_NPU";
  sources.accelerate =
      Document({{"compute_environment", "LOCAL_MACHINE"}, {"distributed_type", kind}}, "accelerate.yaml");
  std::string script =
      script_preamble(sources, {}) + accelerate_command(cluster) + R"( -m axolotl.cli.train "$here/train.yaml")";
  // The folder then still works once it has been copied to another machine.
  if (sources.deepspeed) script += R"( --deepspeed "$here/ds_config.json")";
  return plan_folder(sources, train_keys(), script + " \"$@\"\n", folder, host);
}

}  // namespace memplan::axolotl
