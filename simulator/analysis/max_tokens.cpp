#include "simulator/analysis/max_tokens.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>
#include <vector>

#include "simulator/allocator/device_need.hpp"
#include "simulator/analysis/verdict.hpp"
#include "simulator/data/collator.hpp"
#include "simulator/loops/training.hpp"

// What a workload needs never falls as its samples grow, so there is one length at which it stops fitting, and a few
// secant steps find it. The answer is the shortest of those of all workloads.
namespace memplan {
namespace {

constexpr Count kFinestGrain = 8;
constexpr Count kLengthsPerDoubling = 256;
constexpr int kSecantsPerHalving = 4;

Count grain_of(Count tokens) {
  const auto doubling = static_cast<Count>(std::bit_floor(static_cast<std::uint64_t>(tokens)));
  return std::max(kFinestGrain, doubling / kLengthsPerDoubling);
}

Count next_length(Count tokens) { return round_length(tokens) + grain_of(tokens); }

// The bounds may be orders of magnitude apart.
Count middle(Count low, Count high) {
  return std::llround(std::sqrt(static_cast<double>(std::max(low, high / 16)) * static_cast<double>(high)));
}

// A packed row is padded, and so gets a mask, only under a cutoff that the collator rounds up. Where it rounds nothing,
// the cutoff decides whether a mask is aligned.
bool is_worse_a_little_shorter(const Scenario& scenario, Count tokens) {
  const Count multiple = scenario.job.recipe.padding_multiple;
  return scenario.job.packs && (multiple > 1 || may_copy_mask(scenario)) && tokens >= std::max<Count>(multiple, 2);
}

struct Point {
  Count tokens = 0;
  Bytes device = 0;
  Bytes host = 0;
  bool fits = true;
};

class Search {
 public:
  Search(const Scenario& scenario, const KnownLength& known)
      : scenario_(scenario),
        fullest_rank_(known.fullest_rank),
        origin_{0, known.resident, known.host <= room_on_host(scenario.cluster) ? known.host : 0},
        known_{known.tokens, known.need, known.host, known.fits} {}

  // No batch of up to this many tokens needs more than one of these. The likeliest to bind comes first.
  std::vector<Workload> workloads_up_to(Count tokens) const {
    const Count multiple = scenario_.job.recipe.padding_multiple;
    std::vector<Workload> workloads = worst_workloads(scenario_, tokens);
    if (is_worse_a_little_shorter(scenario_, tokens)) {
      const std::vector<Workload> padded = worst_workloads(scenario_, tokens % multiple == 0 ? tokens - 1 : tokens);
      workloads.insert(workloads.begin(), padded.begin(), padded.end());
    } else if (tokens >= multiple) {
      // Without a mask, attention takes another path, which now and then keeps a little more.
      for (const Workload& unpadded : exact_workloads(scenario_, round_down(tokens, multiple))) {
        if (is_fullest(unpadded) && std::ranges::count(workloads, unpadded) == 0) workloads.push_back(unpadded);
      }
    }
    std::stable_partition(workloads.begin(), workloads.end(),
                          [&](const Workload& workload) { return is_fullest(workload); });
    return workloads;
  }

  // The longest length from `low` to `high` at which one workload fits. That `low` does is known.
  Count longest(std::size_t workload, Count low, Count high, bool tries_high_first) const {
    Point older = origin_;
    Point newer = known_;
    const Count unmeasured_low = low;
    const Count unmeasured_high = high;
    for (int round = 1; low < high; ++round) {
      Count aim = round == 1 && tries_high_first ? high : where_full(older, newer);
      const bool is_outside =
          (aim < low && low != unmeasured_low) || (aim > next_length(high) && high != unmeasured_high);
      if (is_outside || round % (kSecantsPerHalving + 1) == 0) aim = middle(low, high);
      const Count tokens = aim >= high ? high : std::min(high, std::max(round_length(aim), next_length(low)));
      const Point point = measure(workload, tokens);
      if (point.fits) {
        low = tokens;
      } else {
        high = round_length(tokens - 1);
      }
      if (tokens != newer.tokens) older = newer;
      newer = point;
    }
    return low;
  }

 private:
  bool is_fullest(const Workload& workload) const { return workload.rank == fullest_rank_; }

  // A very short length has fewer workloads than the others.
  Point measure(std::size_t workload, Count tokens) const {
    const Cluster& cluster = scenario_.cluster;
    const std::vector<Workload> all = workloads_up_to(tokens);
    const Recording recording = record_training(scenario_, all[workload % all.size()]);
    const Bytes need = device_need(recording, cluster.allocator);
    const HostUse host = replay_on_host(recording, scenario_);
    return {tokens, need, host.peak, holds(host, cluster) && fits_device(recording, need, cluster)};
  }

  // Where the line through two points fills the card or the host.
  Count where_full(const Point& a, const Point& b) const {
    const auto secant = [&](Bytes Point::*bytes, Bytes room) {
      const double slope = static_cast<double>(b.*bytes - a.*bytes) / static_cast<double>(b.tokens - a.tokens);
      return b.tokens + static_cast<Count>(std::floor(static_cast<double>(room - b.*bytes) / std::max(1.0, slope)));
    };
    const Cluster& cluster = scenario_.cluster;
    return std::min(secant(&Point::device, room_on_device(cluster)), secant(&Point::host, room_on_host(cluster)));
  }

  const Scenario& scenario_;
  Count fullest_rank_;
  Point origin_;
  Point known_;
};

}  // namespace

Count round_length(Count tokens) { return tokens <= 0 ? 0 : round_down(tokens, grain_of(tokens)); }

Count find_max_tokens(const Scenario& scenario, Count limit, const KnownLength& known) {
  const bool covers_shorter = known.is_worst_batch && !is_worse_a_little_shorter(scenario, known.tokens);
  const Count low = known.fits && covers_shorter ? known.tokens : 0;
  // A dataset's batch may fail for its evaluation, and so tells nothing of its own length.
  Count high = known.fits || scenario.data ? limit : std::min(limit, round_length(known.tokens - 1));
  const Search search(scenario, known);
  const std::size_t workloads = search.workloads_up_to(limit).size();
  // It ends once every workload has fitted at the same length.
  for (std::size_t turn = 0, agreed = 0; agreed < workloads && low < high; ++turn) {
    const Count longest = search.longest(turn % workloads, low, high, turn > 0);
    agreed = longest == high ? agreed + 1 : 1;
    high = longest;
  }
  return std::max(low, high);
}

}  // namespace memplan
