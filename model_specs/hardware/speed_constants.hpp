#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace memplan {

// What data/speed-fit.json holds: how much of a device's rates a real job reaches, and what the host adds.
struct SpeedConstants {
  double matmul_share = 0;
  double attention_share = 0;
  double memory_share = 0;
  double cached_share = 0;  // the time of a byte in the cache, against one in memory
  double link_share = 0;    // of NVLink or its like
  double pcie_share = 0;    // to the host, and to other devices by way of it
  double network_share = 0;
  double kernel_seconds = 0;     // of the device, however little the kernel does
  double dequantized_bytes = 0;  // that could be moved in the time that a weight takes to be unpacked
  double launch_seconds = 0;     // This and the four below are the host's, for each of their kind of Work.
  double module_hook_seconds = 0;
  double parameter_hook_seconds = 0;
  double shard_view_seconds = 0;
  double dequantization_seconds = 0;
  double host_update_bytes_per_second = 0;  // of the weights that a node's CPUs step
};

struct NamedConstant {
  std::string_view name;
  double SpeedConstants::*value;
};

inline constexpr std::array<NamedConstant, 15> kSpeedConstants = {{
    {"matmul_share", &SpeedConstants::matmul_share},
    {"attention_share", &SpeedConstants::attention_share},
    {"memory_share", &SpeedConstants::memory_share},
    {"cached_share", &SpeedConstants::cached_share},
    {"link_share", &SpeedConstants::link_share},
    {"pcie_share", &SpeedConstants::pcie_share},
    {"network_share", &SpeedConstants::network_share},
    {"kernel_seconds", &SpeedConstants::kernel_seconds},
    {"dequantized_bytes", &SpeedConstants::dequantized_bytes},
    {"launch_seconds", &SpeedConstants::launch_seconds},
    {"module_hook_seconds", &SpeedConstants::module_hook_seconds},
    {"parameter_hook_seconds", &SpeedConstants::parameter_hook_seconds},
    {"shard_view_seconds", &SpeedConstants::shard_view_seconds},
    {"dequantization_seconds", &SpeedConstants::dequantization_seconds},
    {"host_update_bytes_per_second", &SpeedConstants::host_update_bytes_per_second},
}};

struct SpeedFit {
  SpeedConstants constants;
  double error_median = 0;  // of the runs, each by a fit without its source
  double error_p90 = 0;
  std::vector<std::string> measured_traits;  // of the published runs
};

const SpeedFit& speed_fit();

}  // namespace memplan
