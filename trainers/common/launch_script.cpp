#include "trainers/common/launch_script.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "support/text.hpp"
#include "trainers/common/shell.hpp"

namespace memplan {
namespace {

std::string choice_of_devices(const Sources& sources) {
  const Cluster& cluster = sources.hardware;
  const char* variable =
      cluster.device.platform == Platform::cuda ? "CUDA_VISIBLE_DEVICES" : "ASCEND_RT_VISIBLE_DEVICES";
  for (const auto& [name, list] : sources.launch.placement) {
    std::vector<std::string> devices = split(list, ',');
    std::erase(devices, "");
    if (!name.ends_with("_VISIBLE_DEVICES") || std::ssize(devices) < cluster.ranks_per_node()) continue;
    devices.resize(cluster.ranks_per_node());
    return fmt::format("export {}={}\n", name.starts_with("CUDA") ? variable : name,
                       shell_quoted(fmt::format("{}", fmt::join(devices, ","))));
  }
  if (cluster.ranks > 1) return "";
  // A lone process that sees several devices uses them all.
  return fmt::format("{0}=${{{0}:-0}}\nexport {0}=\"${{{0}%%,*}}\"\n", variable);
}

// Each node would otherwise pick a free port of its own.
std::string choice_of_nodes(const Sources& sources) {
  const auto with_default = [&](const std::string& name, const std::string& fallback) {
    const auto pasted = sources.launch.placement.find(name);
    const std::string value = pasted != sources.launch.placement.end() ? pasted->second : fallback;
    return value.empty() ? "" : fmt::format("export {0}=${{{0}:-{1}}}\n", name, shell_quoted(value));
  };
  if (sources.hardware.nodes == 1) return "unset NODE_RANK MASTER_ADDR\n" + with_default("MASTER_PORT", "");
  return with_default("MASTER_ADDR", "") + with_default("MASTER_PORT", "29500") +
         R"(: "${NODE_RANK:?set it to the number of this node, from 0}" "${MASTER_ADDR:?set it to the address of node 0}")"
         "\n";
}

}  // namespace

std::string script_preamble(const Sources& sources, const std::vector<std::string>& own_variables) {
  const Cluster& cluster = sources.hardware;
  if (cluster.ranks % cluster.nodes != 0) {
    throw InputError(
        fmt::format("--out: a launcher starts as many ranks on each node, and {} do not divide among {} nodes; "
                    "change --devices or --nodes",
                    cluster.ranks, cluster.nodes));
  }
  std::string text(kScriptOpening);
  if (cluster.nodes > 1) text += "# Run it on each node, with NODE_RANK and MASTER_ADDR set.\n";
  text += "# The plan holds for the versions in requirements.txt.\n";
  if (const std::vector<std::string>& unknown = sources.launch.unknown_variables; !unknown.empty()) {
    text += fmt::format("# Set these as your own command did: {}.\n", fmt::join(unknown, ", "));
  }
  text += R"sh(set -eu
here=$(cd "$(dirname "$0")" && pwd)
case $here in *[!A-Za-z0-9_./-]*) # Launchers split their arguments again, so such a folder gets a plain name.
  link=$(mktemp -d /tmp/memplan.XXXXXX)/plan && ln -s "$here" "$link" && here=$link ;;
esac
)sh";
  std::vector<std::string> unset = {allocator_variable(cluster.device.platform), "PYTORCH_ALLOC_CONF"};
  unset.insert(unset.end(), own_variables.begin(), own_variables.end());
  text += fmt::format("unset {}\n", fmt::join(unset, " ")) + choice_of_devices(sources) + choice_of_nodes(sources);
  for (const auto& [name, value] : sources.environment) {
    text += fmt::format("export {}={}\n", name, shell_quoted(value));
  }
  return text;
}

std::string accelerate_command(const Cluster& cluster) {
  const char* nodes =
      R"( --machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT")";
  return std::string(R"(exec accelerate launch --config_file "$here/accelerate.yaml")") +
         (cluster.nodes > 1 ? nodes : "");
}

}  // namespace memplan
