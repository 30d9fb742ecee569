#include "trainers/common/launchers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "support/errors.hpp"
#include "support/text.hpp"
#include "trainers/common/accelerate.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/shell_text.hpp"

namespace memplan {
namespace {

using Words = std::vector<std::string>;

// The options that are read or harmless. A short one is written `letter:name`.
struct Syntax {
  Launcher launcher;
  const char* name;
  const char* switches;
  const char* with_values;
  const char* short_ones;
  bool takes_abbreviations = false;
};

constexpr Syntax kPython = {Launcher::python, "python", "module unbuffered quiet", "warning",
                            "m:module u:unbuffered B:quiet W:warning"};

// torch/distributed/run.py, get_args_parser.
constexpr Syntax kTorchrun = {
    Launcher::torchrun,
    "torchrun",
    "standalone module no_python run_path use_env virtual_local_rank",
    "nnodes nproc_per_node node_rank master_addr master_port local_addr rdzv_backend rdzv_endpoint rdzv_id rdzv_conf "
    "max_restarts monitor_interval start_method role log_dir redirects tee local_ranks_filter logs_specs numa_binding",
    "m:module r:redirects t:tee",
    true};

// deepspeed/launcher/runner.py, parse_args.
constexpr Syntax kDeepSpeed = {
    Launcher::deepspeed,
    "deepspeed",
    "module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid bind_cores_to_rank quiet",
    "hostfile include exclude num_nodes num_gpus num_accelerators master_port master_addr node_rank launcher "
    "launcher_args "
    "enable_each_rank_log bind_core_list ssh_port venv_script log_level",
    "H:hostfile i:include e:exclude q:quiet",
    true};

// accelerate/commands/launch.py, launch_command_parser.
constexpr Syntax kAccelerate = {
    Launcher::accelerate, "accelerate launch",
    "multi_gpu use_fsdp use_deepspeed use_parallelism_config module no_python quiet debug same_network "
    "enable_cpu_affinity dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation",
    "config_file num_processes num_machines gpu_ids mixed_precision dynamo_backend dynamo_mode machine_rank "
    "main_process_ip main_process_port main_training_function num_cpu_threads_per_process rdzv_backend rdzv_conf "
    "max_restarts monitor_interval role tee log_dir gradient_accumulation_steps gradient_clipping "
    "deepspeed_multinode_launcher deepspeed_hostfile",
    "m:module q:quiet t:tee"};

std::string whole_name(const Syntax& syntax, const std::string& word) {
  for (const std::string& pair : split(syntax.short_ones, ' ')) {
    if (word == '-' + pair.substr(0, 1)) return pair.substr(2);
  }
  std::string name = word.substr(std::min<std::size_t>(2, word.size()));
  std::ranges::replace(name, '-', '_');
  Words names = split(fmt::format("{} {}", syntax.switches, syntax.with_values), ' ');
  if (std::ranges::count(names, name) > 0) return name;
  if (syntax.launcher == Launcher::accelerate && !accelerate_section_of(name).empty()) return name;
  std::erase_if(names, [&](const std::string& whole) { return !whole.starts_with(name); });
  // argparse takes the start of a name only if it shows which of its two spellings is meant.
  const bool is_one_spelling =
      names.size() == 1 && (name.find('_') != std::string::npos || names.front().find('_') == std::string::npos);
  if (syntax.takes_abbreviations && word.starts_with("--") && is_one_spelling) return names.front();
  throw InputError(fmt::format("{} {}: this option is not modelled", syntax.name, as_written(word)));
}

LauncherCall read_options(const Syntax& syntax, const Words& words) {
  LauncherCall call{syntax.launcher};
  auto word = words.begin();
  for (; word != words.end() && word->starts_with('-'); ++word) {
    const std::size_t sign = word->find('=');
    const std::string name = whole_name(syntax, word->substr(0, sign));
    if (sign != std::string::npos) {
      call.options[name] = word->substr(sign + 1);
    } else if (std::ranges::count(split(syntax.switches, ' '), name) > 0) {
      call.options[name] = "";
    } else if (word + 1 != words.end()) {
      call.options[name] = *++word;
    }
  }
  if (word == words.end()) throw InputError(fmt::format("{}: the command names no script", syntax.name));
  call.program.assign(word, words.end());
  if (call.options.contains("module")) {
    std::ranges::replace(call.program.front(), '.', '/');
    call.program.front() += ".py";
  }
  call.passes_local_rank = syntax.launcher == Launcher::deepspeed && !call.options.contains("no_local_rank");
  return call;
}

// A launcher's options, or the variables that stand for them.
struct Call {
  const std::map<std::string, std::string>& options;
  bool is_overruled;  // by --devices, so that a count that cannot be read does not matter

  bool has(const char* name) const { return options.contains(name); }
  std::string text(const char* name) const { return has(name) ? options.at(name) : ""; }

  std::optional<Count> count(const char* name) const {
    if (!has(name) || is_overruled) return std::nullopt;
    const std::optional<double> number = parse_number(text(name));
    if (!number || *number < 1 || *number > kMostRanks || text(name).find_first_of(".eE") != std::string::npos) {
      throw InputError(
          fmt::format("{} {}: write a whole number from 1 to {}, or give the number of ranks with --devices", name,
                      text(name), kMostRanks));
    }
    return static_cast<Count>(*number);
  }
};

// Empty where the launcher leaves it to its config, or to the devices that it sees.
struct Ranks {
  std::optional<Count> per_node;
  std::optional<Count> nodes;
};

// Empty if the user's shell fills the list in.
std::optional<Count> listed_in(const std::string& name, const std::string& list) {
  if (list.find('$') != std::string::npos || list == "all") return std::nullopt;
  Words devices = split(list, ',');
  std::erase(devices, "");
  const auto is_id = [](const std::string& id) {
    return id.find_first_not_of("0123456789") == std::string::npos || id.starts_with("GPU-") || id.starts_with("MIG-");
  };
  if (devices.empty() || !std::ranges::all_of(devices, is_id) ||
      std::set(devices.begin(), devices.end()).size() < devices.size()) {
    throw InputError(
        fmt::format("{}={}: write the numbers of one or more different devices, with commas between them", name, list));
  }
  return std::ssize(devices);
}

void choose_devices(const std::string& name, const std::string& list, Launch& launch) {
  launch.visible_devices = listed_in(name, list);
  if (!launch.visible_devices) return;
  std::erase_if(launch.placement, [](const auto& variable) { return variable.first.ends_with("_VISIBLE_DEVICES"); });
  launch.placement[name.ends_with("_VISIBLE_DEVICES") ? name : "CUDA_VISIBLE_DEVICES"] = list;
}

void take_placement(Environment& environment, Launch& launch) {
  for (const char* name :
       {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"}) {
    if (const auto variable = environment.extract(name)) choose_devices(name, variable.mapped(), launch);
  }
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) launch.placement.insert(environment.extract(name));
  for (const char* name : {"NNODES", "NPROC_PER_NODE", "NODE_RANK"}) environment.erase(name);
}

// LLaMA-Factory's launcher.py, launch, starts torchrun only if it sees several devices, or is forced to.
Ranks ranks_of_variables(const Call& variables, const Launch& launch) {
  for (const std::string& name : launch.unknown_variables) {
    if ((name == "NNODES" || name == "NPROC_PER_NODE" || name.ends_with("_VISIBLE_DEVICES")) &&
        !variables.is_overruled) {
      throw InputError(name +
                       ": only your shell knows its value; write it out, or give the number of ranks with --devices");
    }
  }
  const bool is_forced = is_enabled(variables.options, "FORCE_TORCHRUN") || is_enabled(variables.options, "USE_MCA");
  if (launch.visible_devices == 1 && !is_forced) return {};
  return {variables.count("NPROC_PER_NODE"), variables.count("NNODES")};
}

Ranks ranks_of_python(const Launch& launch) {
  if (launch.visible_devices > 1) {
    throw InputError("python: one process that sees several devices is not modelled; a launcher starts one for each");
  }
  return {1, 1};
}

Ranks ranks_of_torchrun(const Call& call) {
  const std::string per_node = call.text("nproc_per_node");
  const bool takes_all = per_node == "auto" || per_node == "gpu" || per_node == "npu";
  return {takes_all ? std::nullopt : std::optional(call.count("nproc_per_node").value_or(1)), call.count("nnodes")};
}

// Its own options replace the visible devices.
Ranks ranks_of_deepspeed(const Call& call, Request& request) {
  const char* per_node = call.has("num_accelerators") ? "num_accelerators" : "num_gpus";
  if (call.has(per_node) || call.has("include")) {
    request.launch.visible_devices.reset();
    std::erase_if(request.launch.placement,
                  [](const auto& variable) { return variable.first.ends_with("_VISIBLE_DEVICES"); });
  }
  if (call.is_overruled) return {};
  const auto ask = [](const char* option) {
    return InputError(fmt::format(
        "deepspeed --{}: this does not show how many ranks start; give their number with --devices", option));
  };
  if (call.has("exclude")) throw ask("exclude");
  if (!call.has("include")) {
    if (call.has("hostfile") && !(call.has(per_node) && call.has("num_nodes"))) throw ask("hostfile");
    return {call.count(per_node), call.count("num_nodes")};
  }
  if (call.has(per_node) || call.has("num_nodes")) {
    throw InputError("deepspeed --include: DeepSpeed refuses it together with --num_gpus or --num_nodes");
  }
  const Words hosts = split(call.text("include"), '@');
  std::set<std::optional<Count>> counts;
  for (const std::string& host : hosts) {
    const std::size_t colon = host.find(':');
    if (colon == std::string::npos) throw ask("include");
    choose_devices("--include", host.substr(colon + 1), request.launch);
    counts.insert(request.launch.visible_devices);
  }
  if (counts.size() > 1 || !*counts.begin()) throw ask("include");
  return {*counts.begin(), std::ssize(hosts)};
}

// Its flags win over its config (accelerate/commands/launch.py, _validate_launch_command), which then counts the ranks.
Ranks ranks_of_accelerate(const Call& call, Request& request) {
  if (request.accelerate.empty() && call.has("config_file")) {
    request.accelerate = std::filesystem::path(request.launch.folder) / call.text("config_file");
  }
  if (call.has("gpu_ids") && call.text("gpu_ids") != "all") {
    choose_devices("--gpu_ids", call.text("gpu_ids"), request.launch);
  }
  std::vector<std::string>& flags = request.accelerate_flags;
  for (const char* name : {"num_processes", "num_machines"}) {
    if (const std::optional<Count> count = call.count(name)) flags.push_back(fmt::format("{}={}", name, *count));
  }
  request.launch.names_processes = call.has("num_processes");
  int kinds = 0;
  for (const auto& [name, kind] :
       {std::pair("multi_gpu", "MULTI_GPU"), {"use_fsdp", "FSDP"}, {"use_deepspeed", "DEEPSPEED"}}) {
    if (!call.has(name)) continue;
    if (++kinds > 1) {
      throw InputError("accelerate launch: it takes only one of --multi_gpu, --use_fsdp and --use_deepspeed");
    }
    flags.push_back(fmt::format("distributed_type={}", kind));
  }
  for (const auto& [name, value] : call.options) {
    const std::string section = accelerate_section_of(name);
    if (!section.empty()) flags.push_back(fmt::format("{}.{}={}", section, name, value));
  }
  if (call.has("mixed_precision")) flags.push_back("mixed_precision=" + call.text("mixed_precision"));
  if (call.has("dynamo_backend")) flags.push_back("dynamo_config.dynamo_backend=" + call.text("dynamo_backend"));
  return {};
}

}  // namespace

LauncherCall read_launcher(const std::vector<std::string>& words) {
  if (words.empty()) return {};
  const std::string name = std::filesystem::path(words.front()).filename();
  if (name == "torchrun") return read_options(kTorchrun, {words.begin() + 1, words.end()});
  if (name == "deepspeed" || name == "ds") return read_options(kDeepSpeed, {words.begin() + 1, words.end()});
  if (name == "accelerate-launch") return read_options(kAccelerate, {words.begin() + 1, words.end()});
  if (name == "accelerate" && words.size() > 1 && words[1] == "launch") {
    return read_options(kAccelerate, {words.begin() + 2, words.end()});
  }
  if (!name.starts_with("python")) return {.program = words};

  LauncherCall python = read_options(kPython, {words.begin() + 1, words.end()});
  const std::string& module = python.program.front();
  const Words rest(python.program.begin() + 1, python.program.end());
  if (module == "accelerate/commands/launch.py") return read_options(kAccelerate, rest);
  if (module == "deepspeed/launcher/runner.py") return read_options(kDeepSpeed, rest);
  if (module != "torch/distributed/run.py" && module != "torch/distributed/launch.py") return python;
  LauncherCall call = read_options(kTorchrun, rest);
  call.passes_local_rank = module.ends_with("launch.py") && !call.options.contains("use_env");
  return call;
}

void count_ranks(const LauncherCall& call, bool reads_node_variables, Environment& environment, Request& request) {
  const Environment given = environment;
  take_placement(environment, request.launch);
  const Call asked{call.options, request.counts_devices};
  Ranks ranks;
  switch (call.launcher) {
    case Launcher::trainers:
      if (reads_node_variables) ranks = ranks_of_variables({given, request.counts_devices}, request.launch);
      break;
    case Launcher::python: ranks = ranks_of_python(request.launch); break;
    case Launcher::torchrun: ranks = ranks_of_torchrun(asked); break;
    case Launcher::deepspeed: ranks = ranks_of_deepspeed(asked, request); break;
    case Launcher::accelerate: ranks = ranks_of_accelerate(asked, request); break;
  }
  if (request.counts_devices) return;

  const std::optional<Count>& visible = request.launch.visible_devices;
  if (ranks.per_node && visible && *ranks.per_node > *visible) {
    throw InputError(fmt::format("the command starts {} ranks on a node, and lets them see only {} of its devices",
                                 *ranks.per_node, *visible));
  }
  const std::optional<Count> per_node = ranks.per_node ? ranks.per_node : visible;
  if (!per_node && ranks.nodes.value_or(1) > 1) {
    throw InputError(fmt::format("the command starts {} nodes, and does not say with how many devices; add --devices",
                                 *ranks.nodes));
  }
  if (!per_node) return;
  request.counts_devices = ranks.per_node || ranks.nodes;
  if (request.counts_devices && !request.nodes) request.nodes = ranks.nodes.value_or(1);
  request.devices = *per_node * request.nodes.value_or(1);
  if (request.devices > kMostRanks) {
    throw InputError(fmt::format("the command is past the limit of {} ranks", kMostRanks));
  }
}

}  // namespace memplan
