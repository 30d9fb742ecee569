#include "simulator/analysis/step_time.hpp"

#include <algorithm>
#include <cmath>

#include "model_specs/hardware/overheads.hpp"

// The host queues kernels ahead of the device, and the links carry what is prefetched while the device computes. So a
// pass takes as long as the busiest of the three. The CPU's optimizer and NVMe hold up everything else.
namespace memplan {
namespace {

// No published run tells these apart, so they are assumed and not fitted.
struct Assumptions {
  double fp32_share = assumed("fp32_matmul_share");
  double wide_fp32_share = assumed("wide_fp32_matmul_share");
  double pageable_share = assumed("pageable_copy_share");
  double nvme_bytes_per_second = assumed("nvme_bytes_per_second");
  double hop_seconds = assumed("ring_hop_seconds");
};

const Assumptions& assumptions() {
  static const Assumptions kAssumptions;
  return kAssumptions;
}

double node_link_rate(const Cluster& cluster, const SpeedConstants& constants) {
  const DeviceRates& rates = cluster.device.rates;
  const Count peers = cluster.ranks_per_node() - 1;
  double rate = rates.link * (cluster.device.has_fast_link ? constants.link_share : constants.pcie_share);
  if (peers > 0 && peers < rates.mesh_peers) rate *= static_cast<double>(peers) / static_cast<double>(rates.mesh_peers);
  return rate;
}

double link_rate(const Cluster& cluster, const SpeedConstants& constants) {
  const double rate = node_link_rate(cluster, constants);
  return cluster.nodes > 1 ? std::min(rate, cluster.network() * constants.network_share) : rate;
}

double host_seconds(const Work& work, const SpeedConstants& constants) {
  return work.launches * constants.launch_seconds + work.module_hooks * constants.module_hook_seconds +
         work.parameter_hooks * constants.parameter_hook_seconds + work.shard_views * constants.shard_view_seconds +
         work.dequantizations * constants.dequantization_seconds;
}

double device_seconds(const Work& work, const Device& device, const SpeedConstants& constants) {
  const DeviceRates& rates = device.rates;
  const int capability = device.compute_capability;
  const bool is_for_graphics = capability == 86 || capability == 89 || capability >= 120;
  const double fp32_share = is_for_graphics ? assumptions().wide_fp32_share : assumptions().fp32_share;
  const double bytes = work.memory_bytes + work.cached_bytes * constants.cached_share +
                       work.dequantized_weights * constants.dequantized_bytes;
  return (work.matmul_flops + work.fp32_matmul_flops / fp32_share) / (rates.matmul * constants.matmul_share) +
         work.attention_flops / (rates.attention * constants.attention_share) +
         bytes / (rates.memory * constants.memory_share) + work.launches * constants.kernel_seconds;
}

struct PassTimes {
  double host = 0;
  double compute = 0;
  double copies = 0;
  double exposed = 0;  // on the links, while the device waits
  double hidden = 0;   // on the links, while it computes
  double shared_by_the_node = 0;
};

PassTimes times_of(const Work& work, const Cluster& cluster, const SpeedConstants& constants) {
  const DeviceRates& rates = cluster.device.rates;
  const auto ranks = static_cast<double>(cluster.ranks);
  const auto on_links = [&](double bytes) { return bytes * (ranks - 1) / ranks / link_rate(cluster, constants); };
  const double hops = static_cast<double>(cluster.ranks_per_node() - 1) + 2 * std::log2(cluster.nodes);

  const double host = host_seconds(work, constants);
  const double compute = device_seconds(work, cluster.device, constants);
  const double copies = (work.pinned_bytes + work.pageable_bytes / assumptions().pageable_share) /
                        (rates.host_link * constants.pcie_share);
  const double exposed = on_links(work.link_bytes) + work.node_link_bytes / node_link_rate(cluster, constants) +
                         work.collectives * hops * assumptions().hop_seconds;
  const double shared_by_the_node = work.host_update_bytes / constants.host_update_bytes_per_second +
                                    work.nvme_bytes / assumptions().nvme_bytes_per_second;
  return {host,
          compute,
          copies,
          exposed,
          on_links(work.hidden_link_bytes),
          shared_by_the_node * static_cast<double>(cluster.ranks_per_node())};
}

}  // namespace

StepParts step_parts(const StepWork& step, const Cluster& cluster, const SpeedConstants& constants) {
  StepParts parts;
  for (const Pass& pass : step) {
    const PassTimes times = times_of(pass.work, cluster, constants);
    parts.waiting += pass.times * (times.copies + times.exposed + times.shared_by_the_node);
    if (!pass.runs_model) continue;
    parts.launching += pass.times * pass.work.launches * constants.launch_seconds;
    parts.computing += pass.times * times.compute;
  }
  return parts;
}

double step_seconds(const StepWork& step, const Cluster& cluster, const SpeedConstants& constants) {
  double seconds = 0;
  for (const Pass& pass : step) {
    const auto [host, compute, copies, exposed, hidden, shared] = times_of(pass.work, cluster, constants);
    seconds += pass.times * (std::max({host, compute + copies + exposed, exposed + hidden}) + shared);
  }
  return seconds;
}

}  // namespace memplan
