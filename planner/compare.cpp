#include "planner/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <mutex>
#include <numeric>
#include <set>

#include "planner/edits.hpp"
#include "planner/layouts.hpp"
#include "planner/mending.hpp"
#include "planner/outline.hpp"
#include "planner/ranking.hpp"
#include "planner/reach.hpp"
#include "simulator/analysis/speed.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

constexpr double kSecondsPerHour = 3600;

Sources on_device(Sources sources, const Device& device) {
  sources.hardware.set_device(device);
  return sources;
}

// SDPA stands in where FlashAttention-2 does not run.
Sources adapted(const Sources& sources, const Constraints& constraints) {
  const bool helps = !sources.hardware.device.has_flash_attention && !runs(sources);
  const bool is_kept = std::ranges::count(constraints.kept, sources.trainer->key_of(Setting::attention)) > 0;
  return helps && !is_kept ? edited(sources, {.attention = Attention::sdpa}) : sources;
}

// Powers of two past this would raise every option's global batch for the sake of the weakest device.
constexpr Count kMostUnaskedDevices = 128;
constexpr Count kUsualNode = 8;

// A job that no device runs is bad input.
Scenario checked_job(const Sources& sources, const Constraints& constraints, const Market& market) {
  const auto on = [&](const Offer& offer) { return adapted(on_device(sources, offer.device), constraints); };
  const auto running = std::ranges::find_if(market.offers, [&](const Offer& offer) { return runs(on(offer)); });
  Scenario scenario =
      resolve_for_planning(on(running == market.offers.end() ? market.offers.back() : *running), constraints);
  if (market.counts.size() != 1 && scenario.job.resumes && scenario.job.deepspeed()) {
    throw InputError("--devices: name one number; a DeepSpeed checkpoint resumes only on as many devices as wrote it");
  }
  return scenario;
}

// One kind of device, and the counts of it that are worth a plan.
struct Lot {
  Offer offer;
  Sources given;
  Sources base;  // with the edits that this device needs
  std::vector<Count> counts;
  std::string obstacle;  // if there are none
};

class Comparer {
 public:
  Comparer(const Sources& sources, const Constraints& constraints, const Market& market)
      : constraints_(constraints),
        market_(market),
        is_as_given_(market.counts.size() == 1),
        job_(is_as_given_ ? sources : on_devices(sources, reference_count(sources))),
        given_(checked_job(is_as_given_ ? job_ : with_dividing_layout(job_), constraints, market)) {}

  Comparison run(const Progress& progress) {
    std::vector<Lot> lots(market_.offers.size());
    run_each(lots.size(), [&](std::size_t i) { lots[i] = lot_of(market_.offers[i]); });
    set_global_batch(lots);
    std::vector<std::vector<Option>> found(lots.size());
    std::size_t done = 0;
    std::mutex reporting;
    run_each(lots.size(), [&](std::size_t i) {
      found[i] = options_of(lots[i]);
      const std::scoped_lock lock(reporting);
      progress(++done, lots.size());
    });
    Comparison comparison{given_, market_, global_batch_};
    for (std::vector<Option>& options : found) std::ranges::move(options, std::back_inserter(comparison.options));
    rank_options(comparison);
    return comparison;
  }

 private:
  // The devices on which the job's own batch sizes make the global batch.
  Count reference_count(const Sources& sources) const {
    if (!market_.counts.empty() || !sources.hardware.ranks_are_assumed) return sources.hardware.ranks;
    return round_up(kUsualNode, sources.trainer->fewest_ranks(sources));
  }

  Sources sized(const Sources& job, Count count) const { return is_as_given_ ? job : on_devices(job, count); }

  Lot lot_of(const Offer& offer) const {
    Lot lot{offer, on_device(job_, offer.device)};
    lot.base = adapted(lot.given, constraints_);
    try {
      const Scenario scenario = resolve(is_as_given_ ? lot.base : with_dividing_layout(lot.base));
      lot.base = on_working_versions(lot.base, Pins(constraints_.kept, scenario)).value_or(lot.base);
    } catch (const InputError& error) {
      lot.obstacle = error.what();
      return lot;
    }
    lot.counts = market_.counts.empty() ? suitable_counts(lot.base) : market_.counts;
    if (lot.counts.empty()) {
      lot.obstacle = fmt::format("nothing fits at this length on up to {} devices", kMostDevicesTried);
    }
    return lot;
  }

  // The fewest that fit, the fewest without offload, one whole node, and as many as the deadline takes.
  std::vector<Count> suitable_counts(const Sources& base) const {
    const std::optional<Count> fewest = fewest_devices(base, constraints_, 1, Counts::usual, Proof::first_layers);
    if (!fewest) return {};
    std::set<Count> counts = {*fewest, std::max(*fewest, base.hardware.device.node.devices)};
    if (!given_.job.megatron() && !offloads(given_.job)) {
      Constraints without_offload = constraints_;
      without_offload.kept.push_back(given_.key_of(Setting::optimizer_offload));
      counts.insert(
          fewest_devices(base, without_offload, *fewest, Counts::usual, Proof::first_layers).value_or(*fewest));
    }
    if (const std::optional<Count> in_time = count_for_deadline(base, *counts.rbegin())) counts.insert(*in_time);
    return {counts.begin(), counts.end()};
  }

  // It starts from as many as would do if the speed grew in step with them.
  std::optional<Count> count_for_deadline(const Sources& base, Count known) const {
    if (!market_.deadline_hours || !market_.total_tokens) return std::nullopt;
    const double wanted = *market_.total_tokens / *market_.deadline_hours / kSecondsPerHour;
    double of_each = speed_on(base, known) / static_cast<double>(known);
    for (const Count count : device_counts(base, Counts::usual)) {
      if (count > std::max(known, kMostUnaskedDevices)) break;
      if (of_each * static_cast<double>(count) < wanted) continue;
      const double speed = count == known ? of_each * static_cast<double>(count) : speed_on(base, count);
      if (speed >= wanted) return count;
      if (count > known) of_each = speed / static_cast<double>(count);
    }
    return std::nullopt;
  }

  double speed_on(const Sources& base, Count count) const {
    const Sources job = with_dividing_layout(on_devices(base, count));
    if (!runs(job)) return 0;
    if (const Scenario scenario = resolve(job); scenario.job.megatron()) {
      const std::vector<LaidOut> layouts = best_layouts(job, constraints_, 1);
      return layouts.empty() ? 0 : tokens_per_step(scenario) / layouts.front().step_seconds;
    }
    const std::optional<Outline> outline = Attempt(job, constraints_).outline();
    return outline ? outline->tokens_per_second : 0;
  }

  // The job's own, or the least multiple of it that every count can share out.
  void set_global_batch(std::vector<Lot>& lots) {
    const Job& job = given_.job;
    global_batch_ = job.batch * job.accumulation * given_.data_ranks();
    if (is_as_given_) return;
    Count fewest = kMostRanks;
    for (const Lot& lot : lots) fewest = std::min(fewest, lot.counts.empty() ? fewest : lot.counts.front());
    const Count most = market_.counts.empty() ? std::max({kMostUnaskedDevices, fewest, global_batch_}) : kMostRanks;
    const Count least_batch = Pins(constraints_.kept, given_).holds(Setting::micro_batch) ? job.batch : 1;
    for (Lot& lot : lots) {
      if (!lot.counts.empty() && lot.counts.front() > most) {
        lot.obstacle =
            fmt::format("it takes {0} devices, which would raise the global batch; --devices {0} compares that many",
                        lot.counts.front());
      }
      std::erase_if(lot.counts, [&](Count count) { return count > most; });
      for (const Count count : lot.counts) {
        global_batch_ = std::lcm(global_batch_, count * least_batch);
        if (global_batch_ > kMostRanks * job.batch * job.accumulation) {
          throw InputError("--devices: no global batch of a usual size divides among all of these numbers; name fewer");
        }
      }
    }
  }

  std::vector<Option> options_of(const Lot& lot) const {
    if (lot.counts.empty()) return {{.offer = lot.offer, .obstacle = lot.obstacle}};
    std::vector<Option> options(lot.counts.size());
    run_each(options.size(), [&](std::size_t i) { options[i] = option_of(lot, lot.counts[i]); });
    return options;
  }

  Option option_of(const Lot& lot, Count count) const try {
    Option option{lot.offer, count};
    Sources base = with_dividing_layout(sized(lot.base, count));
    const Scenario scenario = resolve(base);
    if (const Count samples = global_batch_ / scenario.data_ranks();
        !is_as_given_ && samples != scenario.job.batch * scenario.job.accumulation) {
      const Count batch = std::gcd(samples, scenario.job.batch);
      base = edited(base, {.batch = Settings::Batch{batch, samples / batch}});
    }
    option.plan = best_plan(sized(lot.given, count), base, constraints_);
    if (!option.plan) {
      option.obstacle = fmt::format("nothing fits at this length on {}", count);
    } else if (const std::optional<Speed>& speed = option.plan->report.speed) {
      option.tokens_per_second = speed->tokens_per_second;
      if (market_.total_tokens) option.hours = *market_.total_tokens / speed->tokens_per_second / kSecondsPerHour;
      if (option.hours && lot.offer.price) option.cost = *option.hours * static_cast<double>(count) * *lot.offer.price;
    }
    return option;
  } catch (const InputError& error) {
    return {.offer = lot.offer, .devices = count, .obstacle = error.what()};
  }

  const Constraints& constraints_;
  const Market& market_;
  bool is_as_given_;  // There is one count, which the documents have already.
  Sources job_;
  Scenario given_;
  Count global_batch_ = 0;
};

}  // namespace

Comparison compare(const Sources& sources, const Constraints& constraints, const Market& market,
                   const Progress& progress) {
  return Comparer(sources, constraints, market).run(progress);
}

}  // namespace memplan
