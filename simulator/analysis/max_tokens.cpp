#include "simulator/analysis/max_tokens.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "simulator/allocator/device_need.hpp"
#include "simulator/analysis/shallow.hpp"
#include "simulator/analysis/verdict.hpp"
#include "simulator/data/collator.hpp"
#include "simulator/loops/training.hpp"
#include "support/run_all.hpp"

// What a workload needs never falls as its samples grow, so there is one length at which it stops fitting, and a few
// secant steps find it. The answer is the shortest of those of all workloads.
namespace memplan {
namespace {

constexpr Count kFinestGrain = 8;
constexpr Count kLengthsPerDoubling = 256;
constexpr int kSecantsPerHalving = 4;
constexpr Count kNearParts = 16;  // Between lengths that differ by less than one such part, the slope hardly changes.
constexpr Count kTrustedParts = 200;
constexpr Count kCoarseParts = 64;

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
  Search(const Scenario& scenario, const KnownLength& known, const std::optional<Aim>& aim, bool is_coarse,
         bool defers_replays)
      : scenario_(scenario),
        aim_(aim),
        is_coarse_(is_coarse),
        defers_replays_(defers_replays),
        fullest_rank_(known.fullest_rank),
        origin_{0, known.resident, known.host <= room_on_host(scenario.cluster) ? known.host : 0},
        known_{known.tokens, known.need, known.host, known.fits},
        recording_(known.recording) {}

  // It ends once every workload has fitted at the same length. It is empty only if a deferred replay has failed.
  std::optional<Count> longest_for_all(Count low, Count high, Count limit) {
    const std::size_t workloads = workloads_up_to(limit).size();
    for (std::size_t turn = 0, agreed = 0; agreed < workloads && low < high; ++turn) {
      Count found = 0;
      if (fails_beside(std::exchange(unreplayed_, nullptr),
                       [&] { found = longest(turn % workloads, low, high, turn > 0); })) {
        return std::nullopt;
      }
      agreed = found == high ? agreed + 1 : 1;
      high = found;
    }
    if (unreplayed_ && !runs_on_device(*unreplayed_, scenario_.cluster)) return std::nullopt;
    return std::max(low, high);
  }

 private:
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
  Count longest(std::size_t workload, Count low, Count high, bool tries_high_first) {
    if (tries_high_first && is_lighter_without_mask(workload, high)) return high;
    Point older = origin_;
    Point newer = known_;
    const Count unmeasured_low = low;
    const Count unmeasured_high = high;
    Count step_back = kNearParts;
    for (int round = 1; low < high; ++round) {
      Count aim = round > 1          ? where_full(older, newer)
                  : tries_high_first ? high
                  : aim_             ? aim_->tokens
                                     : where_full(older, newer);
      const bool is_outside =
          (aim < low && low != unmeasured_low) || (aim > next_length(high) && high != unmeasured_high);
      if (is_outside || round % (kSecantsPerHalving + 1) == 0) aim = middle(low, high);
      if (round > 1 && fails_in_allocator(newer)) {
        aim = std::max(middle(low, high), high - high / step_back);
        step_back = std::max<Count>(step_back / 2, 1);
      }
      // Past a sliding window, attention takes a mask, and the need jumps.
      const Count window = round_length(scenario_.model.masks.window);
      if (round > 2 && low != unmeasured_low && high != unmeasured_high && low <= window && window < high) aim = window;
      const Count tokens = aim >= high ? high : std::min(high, std::max(round_length(aim), next_length(low)));
      const Point point = measure(workload, tokens, tokens <= next_length(low));
      if (point.fits) {
        low = tokens;
      } else {
        high = round_length(tokens - 1);
      }
      if (tokens != newer.tokens) older = newer;
      newer = point;
      if (point.fits) fitted_ = {workload, point};
      if (!is_near(older, newer) && is_as_aimed(newer)) older = along_aim(newer);
      // The slope is sure enough here to tell that the next length is too long.
      if (point.fits && is_near(older, newer) && where_full(older, newer) < next_length(low) - 1) break;
      if (is_coarse_ && high != unmeasured_high && (high - low) * kCoarseParts <= low) break;
    }
    return low;
  }

  // A small replay is over before a new thread would have started.
  bool fails_beside(const std::shared_ptr<const Recording>& recording, const Task& task) const {
    constexpr std::size_t kEventsWorthAThread = 100'000;
    const AllowThreads threads(recording && recording->events.size() >= kEventsWorthAThread ? thread_count() : 1);
    bool fails = false;
    run_all({task, [&] { fails = recording && !runs_on_device(*recording, scenario_.cluster); }});
    return fails;
  }

  static bool is_near(const Point& a, const Point& b) { return std::abs(a.tokens - b.tokens) * kNearParts <= b.tokens; }

  // The need then tells nothing of where it stops, which is seldom much earlier.
  bool fails_in_allocator(const Point& point) const {
    return !point.fits && point.device <= room_on_device(scenario_.cluster) &&
           point.host <= room_on_host(scenario_.cluster);
  }

  bool is_as_aimed(const Point& point) const {
    const Bytes room = room_on_device(scenario_.cluster);
    return aim_ && is_near({aim_->tokens}, point) && std::abs(point.device - room) * kNearParts <= room;
  }

  Point along_aim(const Point& from) const {
    const Count tokens = std::max<Count>(from.tokens / kNearParts, 1);
    return {from.tokens - tokens,
            from.device - std::llround(aim_.value_or(Aim()).bytes_per_token * static_cast<double>(tokens)), from.host};
  }

  // A batch without padding seldom needs more than the worst batch, and the first layers show whether it does. They are
  // trusted only where they also give the need of the batch that has fitted.
  bool is_lighter_without_mask(std::size_t workload, Count tokens) const {
    const auto& [index, point] = fitted_;
    const std::optional<ShallowPair> pair = point.tokens == tokens ? shallow_pair(scenario_) : std::nullopt;
    if (!pair) return false;
    const std::vector<Workload> all = workloads_up_to(tokens);
    const Workload& unmasked = all[workload % all.size()];
    if (is_worse_a_little_shorter(scenario_, tokens) ||
        std::ranges::count(worst_workloads(scenario_, tokens), unmasked) > 0) {
      return false;
    }
    const RoughNeed worst = rough_need(*pair, all[index % all.size()]);
    const RoughNeed other = rough_need(*pair, unmasked);
    return std::abs(worst.most_on_device() - point.device) * kTrustedParts <= point.device &&
           other.most_on_device() <= worst.most_on_device() && other.host <= worst.host;
  }

  bool is_fullest(const Workload& workload) const { return workload.rank == fullest_rank_; }

  // A very short length has fewer workloads than the others. A failure that ends the search needs no figures.
  Point measure(std::size_t workload, Count tokens, bool failure_ends_search) {
    const std::vector<Workload> all = workloads_up_to(tokens);
    const Workload& wanted = all[workload % all.size()];
    if (std::optional<Recording> resized = recording_ ? recording_->resized_to(wanted) : std::nullopt) {
      return judge(std::make_shared<const Recording>(std::move(*resized)), tokens);
    }
    recording_.reset();
    if (failure_ends_search) {
      const Trial trial = try_workload(scenario_, wanted);
      if (trial.fits) unreplayed_.reset();
      return {tokens, trial.need, trial.host, trial.fits};
    }
    const auto recording = std::make_shared<const Recording>(record_training(scenario_, wanted));
    recording_.emplace(scenario_, wanted, recording);
    return judge(recording, tokens);
  }

  Point judge(const std::shared_ptr<const Recording>& recording, Count tokens) {
    const Cluster& cluster = scenario_.cluster;
    const Bytes need = device_need(*recording, cluster.allocator);
    const HostUse host = replay_on_host(*recording, scenario_);
    const bool fits = holds(host, cluster) && need <= room_on_device(cluster) &&
                      (defers_replays_ || runs_on_device(*recording, cluster));
    if (fits && defers_replays_) unreplayed_ = recording;
    return {tokens, need, host.peak, fits};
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
  std::optional<Aim> aim_;
  bool is_coarse_;
  bool defers_replays_;
  Count fullest_rank_;
  Point origin_;
  Point known_;
  std::optional<ResizableRecording> recording_;  // the last of the whole model
  std::pair<std::size_t, Point> fitted_;         // the last workload to have fitted
  std::shared_ptr<const Recording> unreplayed_;  // Its need leaves the margin free.
};

}  // namespace

Count round_length(Count tokens) { return tokens <= 0 ? 0 : round_down(tokens, grain_of(tokens)); }

// Each moment of the run has a secant of its own, since one that does not grow with the length would hide the others.
std::optional<Aim> aim_at_max_tokens(const Scenario& scenario, Count limit) {
  constexpr int kMostRounds = 6;
  const std::optional<ShallowPair> pair = shallow_pair(scenario);
  if (!pair || limit < 2 * kFinestGrain) return std::nullopt;
  const auto needs_at = [&](Count tokens) {
    return rough_need(*pair, worst_workloads(pair->shallow, tokens).front()).device;
  };
  const Bytes room = room_on_device(scenario.cluster);
  Count known = round_length(std::min(scenario.job.cutoff, limit) / 2 + kFinestGrain);
  std::vector<Bytes> known_needs = needs_at(known);
  Aim aim{known < limit ? std::min(2 * known, limit) : kFinestGrain};
  for (int round = 0; round < kMostRounds && aim.tokens != known; ++round) {
    const Count tokens = aim.tokens;
    std::vector<Bytes> needs = needs_at(tokens);
    const bool is_near = std::abs(tokens - known) * kNearParts <= tokens;
    aim = {limit};
    for (std::size_t i = 0; i < needs.size(); ++i) {
      const double slope =
          std::max(1.0, static_cast<double>(needs[i] - known_needs[i]) / static_cast<double>(tokens - known));
      const Count full = tokens + static_cast<Count>(std::floor(static_cast<double>(room - needs[i]) / slope));
      if (full < aim.tokens) aim = {full, slope};
    }
    if (aim.tokens < limit) aim.tokens = std::max(round_length(aim.tokens), kFinestGrain);
    known = tokens;
    known_needs = std::move(needs);
    if (is_near) break;
  }
  return aim;
}

Count find_max_tokens(const Scenario& scenario, Count limit, const KnownLength& known, const std::optional<Aim>& aim,
                      bool is_coarse) {
  const bool covers_shorter = known.is_worst_batch && !is_worse_a_little_shorter(scenario, known.tokens);
  const Count low = known.fits && covers_shorter ? known.tokens : 0;
  // A dataset's batch may fail for its evaluation, and so tells nothing of its own length.
  const Count high = known.fits || scenario.data ? limit : std::min(limit, round_length(known.tokens - 1));
  // The allocator seldom fails where the need fits, so at first it is tried only at each workload's answer.
  const auto search = [&](bool defers_replays) {
    return Search(scenario, known, aim, is_coarse, defers_replays).longest_for_all(low, high, limit);
  };
  if (const std::optional<Count> longest = search(true)) return *longest;
  return search(false).value_or(0);
}

}  // namespace memplan
