#include "cli/reports/compare_words.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "cli/reports/plan_text.hpp"
#include "cli/reports/words.hpp"
#include "model_specs/hardware/speed_constants.hpp"

namespace memplan {
namespace {

double burden_of(const Option& option) {
  return option.cost.value_or(static_cast<double>(option.devices.value_or(1)) / option.tokens_per_second.value_or(1));
}

std::string why(const Option& best, const Market& market) {
  const std::string in_time =
      market.deadline_hours ? fmt::format(" that finish within {:g} hours", *market.deadline_hours) : "";
  if (best.cost) return fmt::format("It is the cheapest of the priced options{}.", in_time);
  const char* hint = "--total-tokens and --price rank them by cost";
  if (market.deadline_hours) {
    return fmt::format("It has the fewest devices of the options{}; --price ranks them by cost.", in_time);
  }
  return fmt::format("It needs the fewest device-hours of all options; {}.", hint);
}

// The fastest of those that cost about the same. Small differences are within the error of the speeds.
const Option* faster_for_little_more(const Option& best, const Comparison& comparison) {
  constexpr double kLittleMore = 1.15;
  constexpr double kClearlyFaster = 1.5;
  const Option* found = nullptr;
  for (const Option& option : comparison.options) {
    const double to_beat =
        found != nullptr ? found->tokens_per_second.value_or(0) : kClearlyFaster * best.tokens_per_second.value_or(0);
    if (option.cost.has_value() == best.cost.has_value() && option.tokens_per_second > to_beat && burden_of(best) > 0 &&
        burden_of(option) <= kLittleMore * burden_of(best)) {
      found = &option;
    }
  }
  return found;
}

std::vector<std::string> no_recommendation(const Comparison& comparison) {
  const std::vector<Option>& options = comparison.options;
  if (std::ranges::none_of(options, [](const Option& option) { return option.plan.has_value(); })) {
    return {"No option fits"};
  }
  const Option& fastest = *std::ranges::max_element(options, {}, &Option::tokens_per_second);
  if (!fastest.hours) return {"No option is recommended", "The speed of these devices is not known."};
  return {fmt::format("No option finishes within {:g} hours", comparison.market.deadline_hours.value_or(0)),
          fmt::format("The fastest is {}, at about {} hours; --devices tries other numbers.", option_in_words(fastest),
                      with_spread(fastest.hours))};
}

}  // namespace

Spread spread_of(double estimate) {
  return {estimate * (1 - speed_fit().error_p90), estimate * (1 + speed_fit().error_p90)};
}

std::string with_spread(const std::optional<double>& estimate) {
  if (!estimate) return "-";
  const auto [low, high] = spread_of(*estimate);
  return fmt::format("{} ({}–{})", roughly(*estimate), roughly(low), roughly(high));
}

std::string option_in_words(const Option& option) {
  return devices_in_words(option.devices.value_or(0), option.offer.device.name);
}

std::vector<std::string> recommendation(const Comparison& comparison) {
  if (!comparison.recommended) return no_recommendation(comparison);
  const Market& market = comparison.market;
  const Option& best = comparison.options[*comparison.recommended];
  std::vector<std::string> sentences = {"Recommended: " + option_in_words(best), why(best, market)};
  if (best.hours) {
    sentences.push_back(fmt::format("It takes about {} hours{}.", with_spread(best.hours),
                                    best.cost ? " and costs about " + with_spread(best.cost) : ""));
  }
  if (market.deadline_hours && spread_of(best.hours.value_or(0)).high > *market.deadline_hours) {
    sentences.emplace_back("At the slow end of that range, it misses the deadline.");
  }
  if (const Option* faster = faster_for_little_more(best, comparison)) {
    const double more = burden_of(*faster) / burden_of(best) - 1;
    sentences.push_back(
        fmt::format("{} is {}, for {:.0f}% more {}.", option_in_words(*faster),
                    as_speed(faster->tokens_per_second.value_or(0) / best.tokens_per_second.value_or(1)),
                    100 * std::max(more, 0.0), best.cost ? "cost" : "device-hours"));
  }
  return sentences;
}

std::vector<std::string> assumptions(const Comparison& comparison) {
  const Scenario& given = comparison.given;
  const Cluster& cluster = given.cluster;
  std::vector<std::string> sentences = {
      fmt::format("Every option trains on {} samples a step.", grouped(comparison.global_batch)),
      given.data ? "The samples are as long as the lengths file says." : "Every sample is taken to be of full length.",
      speed_caveat() + (comparison.market.total_tokens ? " The ranges show that." : "")};
  if (comparison.market.total_tokens) {
    sentences.push_back(fmt::format("The run is of {} tokens. Loading, evaluating and saving are not timed.",
                                    grouped(std::llround(*comparison.market.total_tokens))));
  }
  sentences.push_back(
      cluster.host_memory_is_assumed
          ? "Each node is taken to have the RAM that is usual for its device; --host-memory gives yours."
          : fmt::format("Each node has {} of RAM.", gib(cluster.host_memory.value_or(0))));
  const auto spans_nodes = [](const Option& option) {
    return option.plan && option.plan->report.scenario.cluster.nodes > 1;
  };
  if (std::ranges::any_of(comparison.options, spans_nodes)) {
    sentences.push_back(
        cluster.own_network
            ? fmt::format("Each node has a network of {:g} GB/s.", *cluster.own_network / 1e9)
            : "Each node is taken to have the network that is usual for its device; --network gives yours.");
  }
  std::set<std::string> pins;
  for (const Option& option : comparison.options) pins.insert(option.plan ? pins_in_words(*option.plan) : "");
  pins.erase("");
  for (const std::string& pin : pins) sentences.push_back(fmt::format("Some plans run only{}.", pin));
  return sentences;
}

}  // namespace memplan
