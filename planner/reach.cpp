#include "planner/reach.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>
#include <utility>

#include "model_specs/hardware/overheads.hpp"
#include "planner/edits.hpp"
#include "planner/layouts.hpp"
#include "simulator/analysis/check.hpp"
#include "simulator/analysis/estimate.hpp"
#include "simulator/analysis/max_tokens.hpp"
#include "simulator/analysis/verdict.hpp"

namespace memplan {
namespace {

constexpr Count kShortestCutoff = 64;

Count grain_at(Count tokens) {
  Count grain = kShortestCutoff;
  while (64 * grain <= tokens) grain *= 2;
  return grain;
}

// Tries floors in turn, and passes over those that an earlier one has ruled out.
class Floors {
 public:
  // The share that the floor's activations take of what the rest leaves them; empty if it cannot fit.
  std::optional<double> fullness(const Scenario& scenario) {
    static const double kTrusted = assumed("search_trusted_share_of_parts");
    const Kind kind = kind_of(scenario.job);
    const Bytes room = room_on_device(scenario.cluster);
    if (std::ranges::count(hopeless_, kind) > 0 ||
        std::ranges::count(short_of_ram_, std::pair(kind, recompute_of(scenario.job))) > 0 ||
        kTrusted * static_cast<double>(bound_on(scenario.job)) > static_cast<double>(room)) {
      return std::nullopt;
    }
    const Estimate least = estimate(scenario);
    known_.emplace_back(scenario.job, least);
    if (least.resident > room || least.host > room_on_host(scenario.cluster)) {
      hopeless_.push_back(kind);
      return std::nullopt;
    }
    if (least.peak() > room) return std::nullopt;
    return static_cast<double>(least.activations) / static_cast<double>(room - least.peak() + least.activations + 1);
  }

  bool fits(const Sources& floor, Proof proof = Proof::whole_model) {
    const Scenario scenario = resolve(floor);
    if (!fullness(scenario)) return false;
    if (proof == Proof::first_layers && fits_by_first_layers(scenario).value_or(false)) return true;
    const Kind kind = kind_of(scenario.job);
    const Trial trial = try_out(scenario);
    if (trial.overfills_host) short_of_ram_.emplace_back(kind, recompute_of(scenario.job));
    const Bytes at_setup = trial.phase_peak[static_cast<std::size_t>(Phase::setup)].value_or(0);
    if (at_setup > room_on_device(scenario.cluster) ||
        (trial.overfills_host && recompute_of(scenario.job) != Recompute::offloaded)) {
      hopeless_.push_back(kind);
    }
    return trial.fits;
  }

 private:
  using Kind = std::pair<Sharding, bool>;  // and whether it accumulates

  static Kind kind_of(const Job& job) { return {sharding_of(job), job.accumulation > 1}; }

  // The states of a known job that is sharded alike, and the activations of one that computes alike.
  Bytes bound_on(const Job& job) const {
    Bytes resident = 0;
    Bytes activations = 0;
    Bytes held = 0;
    const auto kernels = [](const Job& of) {
      return std::tuple(of.attention, of.uses_liger, of.checkpoints, of.checkpointing);
    };
    for (const auto& [known, least] : known_) {
      if (kind_of(known) == kind_of(job)) resident = std::max(resident, least.resident);
      if (keeps_as_many_weights(sharding_of(job), sharding_of(known))) resident = std::max(resident, least.weights);
      if (job.deepspeed() && job.zero_stage() == known.zero_stage() && job.checkpoints == known.checkpoints &&
          job.checkpointing == known.checkpointing) {
        held = std::max(held, least.held);
      }
      // Only ZeRO-3 changes what a pass keeps.
      const bool keeps_as_much = job.deepspeed() && known.deepspeed() ? job.zero_stage() == 3 || known.zero_stage() < 3
                                                                      : kind_of(known) == kind_of(job);
      if (keeps_as_much && kernels(known) == kernels(job) && known.cutoff <= job.cutoff && known.batch <= job.batch) {
        activations = std::max(activations, least.activations);
      }
    }
    return std::max(resident + activations, held);
  }

  std::vector<std::pair<Job, Estimate>> known_;
  std::vector<Kind> hopeless_;
  std::vector<std::pair<Kind, Recompute>> short_of_ram_;  // whatever the kernels
};

void sort_by_fullness(std::vector<Sources>& all, Count tokens, Floors& floors) {
  std::multimap<double, Sources> sorted;
  for (const Sources& floor : std::exchange(all, {})) {
    sorted.emplace(floors.fullness(resolve(edited(floor, {.cutoff = tokens}))).value_or(1), floor);
  }
  for (const auto& [share, floor] : sorted) all.push_back(floor);
}

bool anything_fits(const Sources& sources, const Constraints& constraints, Proof proof) {
  if (!runs(sources)) return false;  // AutoTP does not divide every number of devices
  if (may_use_megatron(sources, constraints) && !best_layouts(sources, constraints, 1).empty()) return true;
  if (resolve(sources).job.megatron()) return false;
  const Choices choices(sources, constraints);
  Floors floors;
  return std::ranges::any_of(choices.floors(),
                             [&](const Sources& floor) { return floors.fits(choices.expanded(floor), proof); });
}

}  // namespace

Count round_cutoff(Count tokens) { return round_down(tokens, grain_at(tokens)); }

Longest longest_cutoff(const Choices& choices, Count known, Count limit, bool may_need_expansion) {
  std::vector<Sources> left = choices.floors();
  // Memory is only nearly monotonic in the settings, so the job's own may reach further than any floor.
  if (const std::optional<Sources> own = choices.sources_of(choices.own())) left.push_back(*own);
  for (Sources& floor : left) floor = may_need_expansion ? choices.expanded(floor) : floor;
  Floors floors;
  const auto is_hopeless = [&](const Sources& floor) {
    return !floors.fullness(resolve(edited(floor, {.cutoff = std::min(kShortestCutoff, limit)})));
  };
  left.erase(left.begin(), std::ranges::find_if_not(left, is_hopeless));
  // The lightest floors go first, as judged at the length that one of them is expected to reach.
  if (known > 0) {
    sort_by_fullness(left, known, floors);
  } else if (!left.empty()) {
    const std::optional<Aim> aim = aim_at_max_tokens(resolve(edited(left.front(), {.cutoff = limit})), limit);
    const Count probe = std::min(aim ? aim->tokens : choices.job().cutoff, limit);
    if (!aim || probe < limit) sort_by_fullness(left, probe, floors);
  }
  Count longest = known;
  Job lightest;
  for (const Sources& floor : left) {
    if (longest >= limit) break;
    const Count next = std::min(longest + grain_at(longest), limit);
    if (!floors.fits(edited(floor, {.cutoff = next}), Proof::first_layers)) continue;
    const Count safe = max_tokens_of(resolve(edited(floor, {.cutoff = limit})));
    if (safe < next) continue;
    longest = safe >= limit ? limit : round_cutoff(safe);
    lightest = resolve(floor).job;
  }

  return {longest, lightest};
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

std::optional<Count> fewest_devices(const Sources& sources, const Constraints& constraints, Count least, Counts kind,
                                    Proof proof) {
  std::vector<Count> counts = device_counts(sources, kind);
  std::erase_if(counts, [&](Count count) { return count < least; });
  const auto is_too_few = [&](Count count) {
    return !anything_fits(with_dividing_layout(on_devices(sources, count)), constraints, proof);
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
