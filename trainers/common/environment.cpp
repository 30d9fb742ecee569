#include "trainers/common/environment.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "model_specs/hardware/overheads.hpp"
#include "support/secrets.hpp"
#include "support/text.hpp"
#include "trainers/common/shell_syntax.hpp"

namespace memplan {
namespace {

constexpr std::size_t kMostTypos = 3;
constexpr const char* kSharedVariable = "PYTORCH_ALLOC_CONF";
constexpr std::array kReadOnAscend = {"HCCL_BUFFSIZE", "P2P_HCCL_BUFFSIZE", "TASK_QUEUE_ENABLE",
                                      "ASCEND_LAUNCH_BLOCKING", "MULTI_STREAM_MEMORY_REUSE"};
// These choose other kernels, or other buffers for HCCL. The first two are LLaMA-Factory's new and old name for one.
constexpr std::array kRefusedOnAscend = {"NPU_JIT_COMPILE", "JIT_COMPILE", "TORCH_NPU_USE_COMPATIBLE_IMPL",
                                         "TORCH_NPU_LAZY_FUSION", "TORCH_HCCL_ZERO_COPY"};

std::string value_of(const Environment& environment, const std::string& name, const std::string& fallback = "") {
  const auto found = environment.find(name);
  return found == environment.end() ? fallback : found->second;
}

bool is_on(const std::string& value) {
  const std::string word = lowercase(value);
  return !word.empty() && word != "0" && word != "false" && word != "no";
}

[[noreturn]] void refuse_variable(const std::string& name) {
  throw InputError(fmt::format("--env {}: this variable can change the memory, and is not modelled", name));
}

Count number_in(const std::string& text, double least, double most, const std::string& where) {
  const std::optional<double> number = parse_number(text);
  if (!number || *number < least || *number > most) {
    throw InputError(fmt::format("--env {}: write a number from {} to {}", where, least, most));
  }
  return static_cast<Count>(*number);
}

AllocatorSettings read_allocator(const std::string& variable, const std::string& text, Platform platform) {
  const bool is_ascend = platform == Platform::ascend;
  AllocatorSettings settings = is_ascend ? AllocatorSettings::for_ascend() : AllocatorSettings();
  bool limits_cache = false;
  for (const std::string& option : split(text, ',')) {
    if (option.empty()) continue;
    const std::vector<std::string> parts = split(option, ':');
    const std::string& name = parts.front();
    const std::string& value = parts.back();
    const std::string where = fmt::format("{}: {}", variable, option);
    if (name == "expandable_segments") {
      if (value != "True" && value != "False") {
        throw InputError("--env " + where + ": write True or False, capitalized");
      }
      settings.expandable_segments = value == "True";
    } else if (name == "max_split_size_mb") {
      settings.max_split_size = number_in(value, 21, 1e9, where) * kMiB;
      limits_cache = true;
    } else if (name == "max_non_split_rounding_mb") {
      settings.max_non_split_rounding = number_in(value, 20, 1e9, where) * kMiB;
    } else if (!is_ascend && name == "roundup_power2_divisions" && parts.size() == 2) {
      settings.divisions = number_in(value, 0, 1024, where);
      if ((settings.divisions & (settings.divisions - 1)) != 0) {
        throw InputError("--env " + where + ": write a power of 2");
      }
    } else if (name == "garbage_collection_threshold") {  // inert, since the job sets no memory fraction
      number_in(value, 0, 1, where);
      limits_cache = true;
    } else if (is_ascend && name == "base_addr_aligned_kb") {
      settings.large_block_alignment = number_in(value, 0, 16, where) * kKiB;
    } else if (is_ascend && name == "segment_size_mb") {
      settings.large_page_size = number_in(value, 20, 512, where) * kMiB;
    } else if (option != "backend:native") {
      throw InputError("--env " + where + ": this option of the allocator is not modelled");
    }
  }
  if (is_ascend && limits_cache && settings.expandable_segments) {
    throw InputError("--env " + variable +
                     ": torch_npu refuses expandable_segments together with max_split_size_mb or " +
                     "garbage_collection_threshold; keep one");
  }
  return settings;
}

// Each kind of parallelism talks through a communicator of its own.
Count further_groups(const Job& job, const Cluster& cluster) {
  const auto count = [](std::initializer_list<Count> sizes) {
    return std::ranges::count_if(sizes, [](Count size) { return size > 1; });
  };
  if (job.megatron()) {
    const ParallelLayout& layout = job.megatron()->layout;
    return count({layout.tensor, layout.pipeline, layout.context, layout.experts,
                  cluster.ranks / (layout.tensor * layout.pipeline)});
  }
  const bool is_hybrid = job.fsdp() && job.fsdp()->is_hybrid && cluster.nodes > 1;
  return is_hybrid ? 2 : count({job.ranks_per_model()});
}

// torch_npu makes a communicator for each peer that a rank sends to (ProcessGroupHCCL.cpp, pointToPoint).
Count neighbours(const Job& job) {
  if (!job.megatron()) return 0;
  const ParallelLayout& layout = job.megatron()->layout;
  return std::min<Count>(layout.pipeline - 1, 2) + std::min<Count>(layout.context - 1, 2);
}

Bytes overhead(const std::string& name) { return from_gib(assumed(name)); }

Bytes communication_buffers(const Environment& environment, const Job& job, const Cluster& cluster) {
  if (cluster.ranks == 1) return 0;
  const Count groups = further_groups(job, cluster);
  if (cluster.device.platform == Platform::cuda) {
    return overhead(cluster.device.has_fast_link ? "nccl_nvlink" : "nccl_pcie") +
           groups * overhead(cluster.device.has_fast_link ? "nccl_further_group" : "nccl_pcie");
  }
  const Count communicators = (job.deepspeed() ? 2 : 1) + groups;  // DeepSpeed clones the world's group.
  const Count each = number_in(value_of(environment, "HCCL_BUFFSIZE", "200"), 1, 1e5, "HCCL_BUFFSIZE");
  const Count each_pair = number_in(value_of(environment, "P2P_HCCL_BUFFSIZE", "20"), 0, 1e5, "P2P_HCCL_BUFFSIZE");
  return 2 * (communicators * each + neighbours(job) * each_pair) * kMiB;  // to send and to receive
}

// Mirrors torch_npu's OptionsManager.cpp, GetTaskQueueEnable.
bool separates_workspaces(const Environment& environment) {
  if (value_of(environment, "ASCEND_LAUNCH_BLOCKING") == "1") return false;
  return number_in(value_of(environment, "TASK_QUEUE_ENABLE", "1"), 0, 2, "TASK_QUEUE_ENABLE") == 2;
}

void refuse_for_torch_npu(const Environment& environment) {
  for (const char* name : kRefusedOnAscend) {
    if (is_on(value_of(environment, name))) refuse_variable(name);
  }
  // With 0 or 2, the tensors of a collective are freed later than with the default.
  const std::string reuse = value_of(environment, "MULTI_STREAM_MEMORY_REUSE", "1");
  if (reuse != "1" && reuse != "3") refuse_variable("MULTI_STREAM_MEMORY_REUSE");
}

// Trainers and accelerate choose their back ends by variables like these.
bool may_choose_back_end(const std::string& name) {
  constexpr std::array<std::string_view, 9> kHarmless = {
      "USE_MODELSCOPE_HUB",  "USE_OPENMIND_HUB", "USE_LIBUV", "USE_TF", "USE_TORCH", "USE_FLAX", "USE_JAX", "USE_HF",
      "ACCELERATE_LOG_LEVEL"};
  return (name.starts_with("USE_") || name.starts_with("ACCELERATE_") || name.starts_with("FSDP_")) &&
         std::ranges::count(kHarmless, name) == 0;
}

void check_names(const Sources& sources, std::vector<std::string> read, Warnings& warnings) {
  constexpr std::array<std::string_view, 5> kRefused = {"PYTORCH_NO_CUDA_MEMORY_CACHING",
                                                        "PYTORCH_NO_NPU_MEMORY_CACHING", "CUBLAS_WORKSPACE_CONFIG",
                                                        "NCCL_BUFFSIZE", "DS_PIN_MEMORY_BACKEND"};
  read.insert(read.begin(), {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF", kSharedVariable});
  read.insert(read.end(), kReadOnAscend.begin(), kReadOnAscend.end());
  read.insert(read.end(), kRefusedOnAscend.begin(), kRefusedOnAscend.end());
  const auto is_read = [&](const std::string& name) { return std::ranges::count(read, name) > 0; };
  const auto is_refused = [&](const std::string& name) {
    return !is_read(name) && (std::ranges::count(kRefused, name) > 0 || may_choose_back_end(name));
  };
  const auto refuse_unknown = [&](const std::string& name) {
    if (is_read(name) || is_refused(name)) throw InputError(name + ": only your shell knows its value; write it out");
  };
  std::ranges::for_each(sources.launch.unknown_variables, refuse_unknown);
  for (const auto& [name, value] : sources.environment) {
    if (value.find('$') != std::string::npos) refuse_unknown(name);
    if (is_refused(name) && is_on(value)) refuse_variable(name);
    if (is_read(name) || name.starts_with("HF_") || name.find("MODELSCOPE") != std::string::npos) continue;
    // A script exports many variables for other purposes.
    if (!sources.launch.shell_scripts.empty() && edit_distance(name, nearest(name, read)) > kMostTypos) continue;
    warnings.push_back(
        {"unknown_variable", fmt::format("--env {} is not among the variables that memplan reads (nearest: {})", name,
                                         nearest(name, read))});
  }
  for (const std::string& assumption : sources.launch.assumptions) warnings.push_back({"script_assumed", assumption});
}

// c10/cuda/CUDAAllocatorConfig.h takes `expandable_segments` from it in torch 2.10, and torch_npu's
// NPUAllocatorConfig.cpp in the release after 2.10.0.post4.
bool reads_shared_variable(const Stack& stack, Platform platform) {
  return platform == Platform::cuda ? stack.is_at_least("torch", {2, 10}) : stack.is_at_least("torch_npu", {2, 10, 1});
}

void apply_allocator(const Environment& environment, Scenario& scenario) {
  Cluster& cluster = scenario.cluster;
  const Platform platform = cluster.device.platform;
  const std::string own = allocator_variable(platform);
  const std::string variable = allocator_variable_in(environment, scenario.stack, platform);
  if (environment.contains(kSharedVariable) && variable != kSharedVariable) {
    if (platform == Platform::ascend && environment.contains(own) && reads_shared_variable(scenario.stack, platform)) {
      throw InputError(fmt::format("--env {}: torch_npu refuses it together with {}; keep one", kSharedVariable, own));
    }
    scenario.warnings.push_back({"allocator_variable_inactive",
                                 fmt::format("{} does nothing here; {} is read in its place", kSharedVariable, own)});
  }
  cluster.allocator = read_allocator(variable, value_of(environment, variable), platform);
  const bool has_expansion = scenario.stack.is_at_least("torch", {2, 1});
  if (cluster.allocator.expandable_segments && !has_expansion) {
    throw InputError(fmt::format("--env {}: torch before 2.1 refuses expandable_segments", variable));
  }
  cluster.may_expand_segments = has_expansion && !environment.contains(variable);
}

}  // namespace

std::pair<std::string, std::string> split_assignment(const std::string& text, const char* form) {
  const std::size_t sign = text.find('=');
  if (sign == 0 || sign == std::string::npos) {
    throw InputError(fmt::format("{}: write {}", shown_value("", text), form));
  }
  return {std::string(trimmed(text.substr(0, sign))), text.substr(sign + 1)};
}

Environment read_environment(const std::vector<std::string>& assignments) {
  Environment environment;
  for (const std::string& text : assignments) {
    const auto [name, value] = split_assignment(text, "--env NAME=VALUE");
    if (!is_variable_name(name)) {
      throw InputError(fmt::format("--env {}: a name has letters, digits and underscores, and no digit first", name));
    }
    environment[name] = value;
  }
  return environment;
}

bool is_enabled(const Environment& environment, const std::string& name, const std::string& fallback) {
  const std::string word = lowercase(value_of(environment, name, fallback));
  return word == "1" || word == "true" || word == "y";
}

std::string allocator_variable_in(const Environment& environment, const Stack& stack, Platform platform) {
  const bool is_shared = environment.contains(kSharedVariable) && !environment.contains(allocator_variable(platform));
  return is_shared && reads_shared_variable(stack, platform) ? kSharedVariable : allocator_variable(platform);
}

void apply_environment(const Sources& sources, const std::vector<std::string>& own_variables, Scenario& scenario) {
  const Environment& environment = sources.environment;
  check_names(sources, own_variables, scenario.warnings);
  apply_allocator(environment, scenario);
  scenario.stack.behaviour.loads_ahead_of_quantizing &= !is_enabled(environment, kSerialLoading);
  Cluster& cluster = scenario.cluster;
  const Platform platform = cluster.device.platform;
  if (platform == Platform::ascend) {
    refuse_for_torch_npu(environment);
    cluster.separates_workspaces = separates_workspaces(environment);
  }
  const std::string prefix = platform == Platform::cuda ? "cuda_" : "ascend_";
  const bool is_older = platform == Platform::cuda && scenario.stack.behaviour.has_larger_context;
  cluster.overhead = overhead(prefix + (is_older ? "context_before_torch_2.1" : "context")) +
                     communication_buffers(environment, scenario.job, cluster);
  cluster.host_overhead = overhead(prefix + "host_process");
  cluster.margin = sources.margin.value_or(overhead(prefix + (scenario.job.fsdp() ? "fsdp_margin" : "margin")));
}

}  // namespace memplan
