#include "trainers/llamafactory/launch.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "support/fields.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/launch_files.hpp"
#include "trainers/common/launch_script.hpp"
#include "trainers/llamafactory/attention.hpp"
#include "trainers/llamafactory/megatron.hpp"
#include "trainers/llamafactory/methods.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

bool is_command(const std::string& word) {
  return word == "train" || word == "chat" || word == "webchat" || word == "api" || word == "export";
}

Program running(const std::string& command, std::size_t arguments) {
  if (command == "train") return {.arguments = arguments, .is_launcher = true, .reads_node_variables = true};
  return {.arguments = arguments, .command = command == "export" ? "export" : "chat", .is_launcher = true};
}

}  // namespace

std::optional<Program> find_cli(std::span<const std::string> words) {
  const std::string& first = words.front();
  if (is_command(first)) return running(first, 1);
  if (first.ends_with("llamafactory/launcher.py")) return Program{1};
  const std::string name = std::filesystem::path(first).filename();
  if (name != "llamafactory-cli" && name != "lmf" && !first.ends_with("llamafactory/cli.py")) return std::nullopt;
  if (words.size() == 1 || !is_command(words[1])) {
    throw InputError(first + ": only `train`, `chat` and `export` are modelled");
  }
  return running(words[1], 2);
}

std::vector<std::string> packages_for(const Sources& sources) {
  const Fields train(sources.train);
  std::vector<std::string> packages;
  if (sources.deepspeed) packages.emplace_back("deepspeed");
  if (asks_for_megatron(sources)) {
    // The package of that name on PyPI is somebody else's.
    packages.insert(packages.end(),
                    {"mcore_adapter @ git+https://github.com/alibaba/ROLL.git#subdirectory=mcore_adapter",
                     "megatron-core", "transformer-engine"});
    return packages;
  }
  const bool is_cuda = sources.hardware.device.platform == Platform::cuda;
  const bool is_flash = read_attention(sources) == Attention::flash;
  if (is_cuda && is_flash && !sources.model->attention()->has_sinks) packages.emplace_back("flash-attn");
  if (is_cuda && sources.model->delta_rule() != nullptr &&
      (sources.stack.behaviour.has_linear_attention_kernels || (is_flash && needs_linear_attention_kernels(sources)))) {
    packages.emplace_back("flash-linear-attention");
  }
  if (train.flag("enable_liger_kernel") || train.flag("use_liger_kernel")) add_liger_packages(sources, packages);
  const bool uses_torchao = train.text("optim").starts_with("adamw_torch_") && train.text("optim").ends_with("bit");
  if (uses_torchao) packages.emplace_back("torchao");
  if (train.is_active("quantization_bit") || sources.model->quantization.is_bitsandbytes() ||
      (train.text("optim").ends_with("bit") && !uses_torchao)) {
    packages.emplace_back("bitsandbytes");
  }
  std::ranges::copy(packages_of_methods(train), std::back_inserter(packages));
  return packages;
}

std::string launch_script(const Sources& sources) {
  const Cluster& cluster = sources.hardware;
  std::string text =
      script_preamble(sources, {"FORCE_TORCHRUN", "OPTIM_TORCH", "RDZV_ID", "USE_MCA", "USE_RAY", "USE_KT", "USE_V1"});
  if (sources.accelerate) {
    return text + accelerate_command(cluster) + " -m llamafactory.launcher \"$here/train.yaml\" \"$@\"\n";
  }
  if (cluster.ranks > 1 || !resolve(sources).job.data_parallel() || is_enabled(sources.environment, "FORCE_TORCHRUN")) {
    text +=
        fmt::format("export FORCE_TORCHRUN=1 NNODES={} NPROC_PER_NODE={}\n", cluster.nodes, cluster.ranks_per_node());
  }
  text += "exec llamafactory-cli train \"$here/train.yaml\"";
  // The folder then still works once it has been copied to another machine.
  if (sources.deepspeed && Release(sources.stack).takes_overrides()) text += " deepspeed=\"$here/ds_config.json\"";
  return text + " \"$@\"\n";
}

}  // namespace memplan::llamafactory
