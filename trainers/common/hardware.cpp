#include "trainers/common/hardware.hpp"

#include <fmt/format.h>

#include "support/fields.hpp"
#include "support/text.hpp"

namespace memplan {

Device find_device(const std::string& name, const Host& host) {
  const std::string lower = lowercase(name);
  const bool is_file = lower.ends_with(".yaml") || lower.ends_with(".yml") || lower.ends_with(".json");
  return is_file ? described_device(Document::read(host, name)) : catalog_device(name);
}

Cluster read_hardware(Request request, const std::optional<Document>& accelerate, const Host& host) {
  bool is_counted = request.knows_devices();
  if (accelerate && !request.counts_devices) {
    const Fields launch(*accelerate);
    // accelerate's commands/launch.py, launch_command, starts one process unless the job is distributed.
    const bool is_alone = lowercase(launch.text("distributed_type")) == "no" || !launch.is_active("distributed_type");
    is_counted |= is_alone || launch.has("num_processes");
    request.devices = is_alone ? 1 : launch.count("num_processes", request.devices, {1, kMostRanks});
    request.nodes = request.nodes.value_or(is_alone ? 1 : launch.count("num_machines", 1, {1, request.devices}));
    if (const std::optional<Count>& visible = request.launch.visible_devices;
        visible && request.devices > *visible * *request.nodes) {
      launch.fail("num_processes", fmt::format("the command lets each node see only {} of its devices", *visible));
    }
  }
  Cluster cluster{
      .ranks = request.devices, .host_memory_is_assumed = !request.host_memory_gib, .ranks_are_assumed = !is_counted};
  cluster.set_device(find_device(request.device, host));
  if (request.network_gb_per_s) cluster.own_network = *request.network_gb_per_s * 1e9;
  const Count per_node = std::max(cluster.device.node.devices, request.launch.visible_devices.value_or(1));
  cluster.nodes = request.nodes.value_or(ceil_div(cluster.ranks, per_node));
  if (cluster.nodes > cluster.ranks) {
    throw InputError(fmt::format("--nodes {}: more than --devices, which counts those of all nodes", cluster.nodes));
  }
  if (request.device_memory_gib) {
    cluster.device.total = from_gib(*request.device_memory_gib);
    cluster.device.total_is_assumed = false;
  }
  if (request.host_memory_gib) cluster.host_memory = from_gib(*request.host_memory_gib);
  return cluster;
}

void warn_of_assumed_memory(const Device& device, Warnings& warnings) {
  if (!device.total_is_assumed) return;
  warnings.push_back({"device_memory_assumed",
                      fmt::format("{} is assumed to hold {:.2f} GiB; --device-memory takes what PyTorch reports",
                                  device.name, in_gib(device.total))});
}

}  // namespace memplan
