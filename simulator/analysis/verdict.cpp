#include "simulator/analysis/verdict.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "model_specs/hardware/overheads.hpp"
#include "simulator/allocator/device_need.hpp"
#include "simulator/analysis/shallow.hpp"
#include "simulator/graph/lifetime_graph.hpp"
#include "simulator/loops/training.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

Verdict verdict_on(const DeviceUse& use, Bytes need, const Cluster& cluster) {
  if (use.failure) return Verdict::oom;
  return need <= room_on_device(cluster) ? Verdict::fits : Verdict::tight;
}

// The peak of the live bytes of a recording that is still being made. Its need can only be larger.
class RunningPeak {
 public:
  Bytes advance(const Recording& recording) {
    for (; position_ < recording.events.size(); ++position_) {
      const Event& event = recording.events[position_];
      if (event.place == Place::device) peak_ = std::max(peak_, live_ += event.sign() * event.bytes);
    }
    return peak_;
  }

 private:
  std::size_t position_ = 0;
  Bytes live_ = 0;
  Bytes peak_ = 0;
};

}  // namespace

DeviceVerdict judge_device(const Recording& recording, const Cluster& cluster) {
  const DeviceUse use = replay_on_device(recording, cluster.allocator, cluster.capacity());
  const Bytes need = device_need(recording, cluster.allocator);
  return {verdict_on(use, need, cluster), use, need};
}

bool runs_on_device(const Recording& recording, const Cluster& cluster) {
  return !replay_on_device(recording, cluster.allocator, cluster.capacity()).failure;
}

Failure describe_failure(const FailedRequest& request, const Scenario& scenario, const Workload& workload) {
  const auto should_continue = [&](const Recording& so_far) { return so_far.origins.size() <= request.storage; };
  const Recording recording = record_training(
      scenario, workload, {.keeps_origins = true, .keeps_events = false, .should_continue = should_continue});
  const std::string module = recording.module_of(request.storage);
  return {request, workload.rank, recording.describe(request.storage) + (module.empty() ? "" : " in " + module)};
}

std::optional<bool> fits_by_first_layers(const Scenario& scenario) {
  static const double kClear = assumed("clear_share_of_limit");
  const std::optional<ShallowPair> pair = shallow_pair(scenario);
  if (!pair) return std::nullopt;
  const auto room = static_cast<double>(room_on_device(scenario.cluster));
  const auto ram = static_cast<double>(room_on_host(scenario.cluster));
  bool is_clear = true;
  for (const Workload& workload : workloads_of(pair->shallow)) {
    const RoughNeed need = rough_need(*pair, workload);
    if (kClear * static_cast<double>(need.least_on_device()) > room) return false;
    is_clear &=
        static_cast<double>(need.most_on_device()) < kClear * room && static_cast<double>(need.host) < kClear * ram;
  }
  return is_clear ? std::optional(true) : std::nullopt;
}

// Most failures come in the first micro-step, so the recording stops once it overfills the card or the host.
Trial try_workload(const Scenario& scenario, const Workload& workload, const std::optional<AllocatorSettings>& other) {
  const Cluster& cluster = scenario.cluster;
  RunningPeak tensors;
  const Bytes room = room_on_device(cluster);
  // The waste takes a pass over all events, so it is worked out only at a new peak near the limit.
  Bytes judged = room - room / 8;
  bool is_first_pass = true;
  const auto should_continue = [&](const Recording& so_far) {
    if (const Bytes peak = tensors.advance(so_far); peak > judged) {
      judged = peak;
      if (peak > room || device_need(so_far, cluster.allocator) > room) return false;
    }
    return !std::exchange(is_first_pass, false) || holds(replay_on_host(so_far, scenario), cluster);
  };
  const Recording recording = record_training(scenario, workload, {.should_continue = should_continue});
  const HostUse host = replay_on_host(recording, scenario);
  Trial trial{.overfills_host = !holds(host, cluster), .host = host.peak};
  const Bytes need = device_need(recording, cluster.allocator);
  trial.need = need;
  trial.fits = !trial.overfills_host && need <= room;
  if (trial.fits) {
    std::vector<Task> replays = {[&] { trial.fits = runs_on_device(recording, cluster); }};
    if (other) {
      replays.emplace_back([&, otherwise = cluster]() mutable {
        otherwise.allocator = other.value_or(cluster.allocator);
        trial.fits_other_allocator =
            device_need(recording, otherwise.allocator) <= room && runs_on_device(recording, otherwise);
      });
    }
    run_all(replays);
  }
  if (!trial.fits) trial.phase_peak = LifetimeGraph(recording).totals().phase_peak;
  return trial;
}

Trial try_out(const Scenario& scenario, const std::optional<AllocatorSettings>& other) {
  Trial all;
  for (const Workload& workload : workloads_of(scenario)) {
    const Trial trial = try_workload(scenario, workload, all.fits_other_allocator ? other : std::nullopt);
    if (!trial.fits) return trial;
    all.fits_other_allocator &= trial.fits_other_allocator;
    all.host = std::max(all.host, trial.host);
  }
  return all;
}

}  // namespace memplan
