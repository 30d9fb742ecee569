#pragma once

#include <optional>

#include "simulator/analysis/report.hpp"
#include "simulator/data/workload.hpp"

namespace memplan {

struct DeviceVerdict {
  Verdict verdict;
  DeviceUse use;  // on the whole card
  Bytes need;     // with the allocator's waste
};

// The one rule. A recording is `oom` if its replay fails on the card. It `fits` if its `device_need` also leaves the
// margin free, and is `tight` otherwise. So the replay, which is erratic near the limit, does not decide what fits.
DeviceVerdict judge_device(const Recording& recording, const Cluster& cluster);

// Whether that verdict is not `oom`.
bool runs_on_device(const Recording& recording, const Cluster& cluster);

// Records the run again, with names, as far as the failure.
Failure describe_failure(const FailedRequest& request, const Scenario& scenario, const Workload& workload);

// A run, as far as it had to go to be judged.
struct Trial {
  bool fits = true;
  bool fits_other_allocator = true;  // too
  bool overfills_host = false;
  Bytes need = 0;         // of the device, in the workload that ends the trial and as far as that has run
  Bytes host = 0;         // of a node, at its peak
  PhaseBytes phase_peak;  // of the tensors, if it does not fit
};

// It fits where `check` would say `fits`, at a fraction of the cost. The same run can be tried on an `other` allocator.
Trial try_out(const Scenario& scenario, const std::optional<AllocatorSettings>& other = std::nullopt);
Trial try_workload(const Scenario& scenario, const Workload& workload,
                   const std::optional<AllocatorSettings>& other = std::nullopt);

// A guess at what `try_out` finds, for a job that is far from the limit. No "fits" for the user may rest on it alone.
std::optional<bool> fits_by_first_layers(const Scenario& scenario);

inline Bytes room_on_device(const Cluster& cluster) { return cluster.capacity() - cluster.margin; }
inline Bytes room_on_host(const Cluster& cluster) { return cluster.host_memory.value_or(CachingAllocator::kUnlimited); }
inline bool holds(const HostUse& use, const Cluster& cluster) { return use.peak <= room_on_host(cluster); }

}  // namespace memplan
