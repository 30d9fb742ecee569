#include "planner/reach.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "planner/edits.hpp"
#include "planner/layouts.hpp"
#include "simulator/analysis/check.hpp"
#include "simulator/analysis/estimate.hpp"
#include "simulator/analysis/verdict.hpp"

namespace memplan {
namespace {

constexpr Count kShortestCutoff = 64;

Count grain_at(Count tokens) {
  Count grain = kShortestCutoff;
  while (64 * grain <= tokens) grain *= 2;
  return grain;
}

// Tries floors in turn, and passes over those whose sharding has already left no room.
class Floors {
 public:
  bool fits(const Sources& floor) {
    const Scenario scenario = resolve(floor);
    const std::pair kind(sharding_of(scenario.job), scenario.job.accumulation > 1);
    if (std::ranges::count(hopeless_, kind) > 0) return false;
    const Estimate least = estimate(scenario);
    const Bytes room = room_on_device(scenario.cluster);
    if (least.resident > room || least.host > scenario.cluster.host_memory.value_or(least.host)) {
      hopeless_.push_back(kind);
      return false;
    }
    if (least.peak() > room) return false;
    if (std::ranges::count(short_of_ram_, std::pair(kind, recompute_of(scenario.job))) > 0) return false;
    const Trial trial = try_out(scenario);
    if (trial.overfills_host) short_of_ram_.emplace_back(kind, recompute_of(scenario.job));
    const Bytes at_setup = trial.phase_peak[static_cast<std::size_t>(Phase::setup)].value_or(0);
    if (at_setup > room || (trial.overfills_host && recompute_of(scenario.job) != Recompute::offloaded)) {
      hopeless_.push_back(kind);
    }
    return trial.fits;
  }

 private:
  using Kind = std::pair<Sharding, bool>;  // and whether it accumulates

  std::vector<Kind> hopeless_;
  std::vector<std::pair<Kind, Recompute>> short_of_ram_;  // whatever the kernels
};

bool anything_fits(const Sources& sources, const Constraints& constraints) {
  if (!runs(sources)) return false;  // AutoTP does not divide every number of devices
  if (may_use_megatron(sources, constraints) && !best_layouts(sources, constraints, 1).empty()) return true;
  if (resolve(sources).job.megatron()) return false;
  const Choices choices(sources, constraints);
  Floors floors;
  return std::ranges::any_of(choices.floors(),
                             [&](const Sources& floor) { return floors.fits(choices.expanded(floor)); });
}

std::vector<Sources> floors_from_lightest(const Choices& choices) {
  std::multimap<Bytes, Sources> by_peak;
  for (const Sources& floor : choices.floors()) by_peak.emplace(estimate(resolve(floor)).peak(), floor);
  std::vector<Sources> floors;
  for (const auto& [peak, floor] : by_peak) floors.push_back(floor);
  return floors;
}

}  // namespace

Count round_cutoff(Count tokens) { return round_down(tokens, grain_at(tokens)); }

Count longest_cutoff(const Choices& choices, Count limit, bool may_need_expansion) {
  Count longest = 0;
  Floors floors;
  std::vector<Sources> tried = floors_from_lightest(choices);
  // Memory is only nearly monotonic in the settings, so the job's own may reach further than any floor.
  if (const std::optional<Sources> own = choices.sources_of(choices.own())) tried.push_back(*own);
  for (Sources& floor : tried) {
    if (may_need_expansion) floor = choices.expanded(floor);
    const Count next = std::min(longest + grain_at(longest), limit);
    if (longest == limit || !floors.fits(edited(floor, {.cutoff = next}))) continue;
    const Count safe = max_tokens_of(resolve(edited(floor, {.cutoff = limit})));
    longest = safe >= limit ? limit : std::max(next, round_cutoff(safe));
  }
  return longest;
}

std::vector<Count> device_counts(const Sources& sources, Counts kind) {
  const Count node = on_devices(sources, kMostDevicesTried).hardware.ranks_per_node();
  std::vector<Count> counts;
  for (Count count = 1; count <= kMostDevicesTried; count += count < node ? 1 : node) counts.push_back(count);
  // Few other counts divide a model among Megatron's ranks.
  if (kind == Counts::usual || sources.trainer->uses_megatron(sources)) {
    std::erase_if(counts, [&](Count count) {
      return !std::has_single_bit(static_cast<std::uint64_t>(count < node ? count : count / node));
    });
  }
  return counts;
}

std::optional<Count> fewest_devices(const Sources& sources, const Constraints& constraints, Count least, Counts kind) {
  std::vector<Count> counts = device_counts(sources, kind);
  std::erase_if(counts, [&](Count count) { return count < least; });
  const auto is_too_few = [&](Count count) {
    return !anything_fits(with_dividing_layout(on_devices(sources, count)), constraints);
  };
  auto low = counts.begin();  // few devices are the likelier answer, so the strides grow from there
  for (std::ptrdiff_t stride = 1; low != counts.end();
       stride = kind == Counts::usual ? 3 : std::max<std::ptrdiff_t>(4 * stride, 7)) {
    const auto high = low + std::min(stride, counts.end() - low) - 1;
    if (!is_too_few(*high)) return *std::partition_point(low, high, is_too_few);
    low = high + 1;
  }
  return std::nullopt;
}

// To lack only RAM is nearer than to lack device memory.
std::optional<Report> nearest_miss(const Choices& choices, bool may_shorten) {
  std::multimap<Bytes, Sources> by_peak;
  std::multimap<Bytes, Sources> by_ram;
  for (Sources floor : choices.floors()) {
    if (may_shorten) floor = edited(floor, {.cutoff = std::min(kShortestCutoff, choices.job().cutoff)});
    floor = choices.expanded(floor);
    const Scenario scenario = resolve(floor);
    const Estimate least = estimate(scenario);
    by_peak.emplace(least.peak(), floor);
    if (scenario.cluster.host_memory && least.peak() <= room_on_device(scenario.cluster)) {
      by_ram.emplace(least.host, floor);
    }
  }
  for (const auto& [ram, floor] : by_ram) {
    Scenario unjudged = resolve(floor);
    unjudged.cluster.host_memory.reset();
    if (try_out(unjudged).fits) return check(resolve(floor));
  }
  return by_peak.empty() ? std::nullopt : std::optional(check(resolve(by_peak.begin()->second)));
}

}  // namespace memplan
