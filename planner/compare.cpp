#include "planner/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "planner/edits.hpp"
#include "planner/layouts.hpp"
#include "planner/mending.hpp"
#include "planner/reach.hpp"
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

void price(Option& option, const Speed& speed, const Market& market) {
  if (!market.total_tokens) return;
  const double hours = *market.total_tokens / speed.tokens_per_second / kSecondsPerHour;
  option.hours = hours;
  if (option.offer.price) option.cost = hours * static_cast<double>(option.devices.value_or(0)) * *option.offer.price;
}

Option try_offer(const Sources& sources, const Constraints& constraints, const Market& market, const Offer& offer) {
  Option option{offer};
  const Sources given = on_device(sources, offer.device);
  Sources base = adapted(given, constraints);
  try {
    const Scenario scenario = resolve(market.finds_fewest ? with_dividing_layout(base) : base);
    base = on_working_versions(base, Pins(constraints.kept, scenario)).value_or(base);
  } catch (const InputError& error) {
    option.obstacle = error.what();
    return option;
  }
  const std::optional<Count> count =
      market.finds_fewest ? fewest_devices(base, constraints, 1) : sources.hardware.ranks;
  if (count) {
    const auto sized = [&](const Sources& job) { return market.finds_fewest ? on_devices(job, *count) : job; };
    option.plan = best_plan(sized(given), with_dividing_layout(sized(base)), constraints);
  }
  if (option.plan || !market.finds_fewest) option.devices = count;
  if (!option.plan) {
    option.obstacle = fmt::format("nothing fits at this length on {}",
                                  count ? std::to_string(*count) : fmt::format("up to {}", kMostDevicesTried));
  } else if (const std::optional<Speed>& speed = option.plan->report.speed) {
    price(option, *speed, market);
  }
  return option;
}

// A job that no device runs is bad input.
Scenario checked_job(const Sources& sources, const Constraints& constraints, const Market& market) {
  const auto on = [&](const Offer& offer) { return adapted(on_device(sources, offer.device), constraints); };
  const auto running = std::ranges::find_if(market.offers, [&](const Offer& offer) { return runs(on(offer)); });
  Scenario scenario =
      resolve_for_planning(on(running == market.offers.end() ? market.offers.back() : *running), constraints);
  const Job& job = scenario.job;
  if (market.finds_fewest && job.resumes && job.deepspeed()) {
    throw InputError("--devices: missing; a DeepSpeed checkpoint resumes only on as many devices as wrote it");
  }
  return scenario;
}

}  // namespace

Comparison compare(const Sources& sources, const Constraints& constraints, const Market& market,
                   const Progress& progress) {
  const Sources job = market.finds_fewest ? on_devices(sources, sources.trainer->fewest_ranks(sources)) : sources;
  Scenario given = checked_job(market.finds_fewest ? with_dividing_layout(job) : job, constraints, market);
  std::vector<Option> options(market.offers.size());
  std::atomic<std::size_t> next = 0;
  std::size_t done = 0;
  std::mutex reporting;
  const std::size_t workers = std::min(thread_count(), options.size());
  const std::size_t threads_of_each = thread_count() / workers;
  const auto work = [&] {
    const AllowThreads threads(threads_of_each);
    for (std::size_t i = next++; i < options.size(); i = next++) {
      options[i] = try_offer(job, constraints, market, market.offers[i]);
      const std::scoped_lock lock(reporting);
      progress(++done, options.size());
    }
  };
  run_all(std::vector<Task>(workers, work));
  return {std::move(given), market.finds_fewest, std::move(options)};
}

}  // namespace memplan
