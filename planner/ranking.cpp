#include "planner/ranking.hpp"

#include <algorithm>
#include <tuple>

namespace memplan {

bool is_in_time(const Option& option, const Market& market) {
  return option.tokens_per_second && (!market.deadline_hours || option.hours <= market.deadline_hours);
}

void rank_options(Comparison& comparison) {
  std::vector<Option>& options = comparison.options;
  const Market& market = comparison.market;
  std::ranges::stable_sort(options, {}, [](const Option& option) {
    return std::tuple(!option.plan, !option.cost, option.cost.value_or(0), -option.tokens_per_second.value_or(0));
  });
  const auto burden = [&](const Option& option) {
    const auto devices = static_cast<double>(option.devices.value_or(1));
    const double unpriced = market.deadline_hours ? devices : devices / option.tokens_per_second.value_or(1);
    return std::tuple(!is_in_time(option, market), !option.cost, option.cost.value_or(unpriced));
  };
  const auto best = std::ranges::min_element(options, {}, burden);
  if (best != options.end() && is_in_time(*best, market)) comparison.recommended = best - options.begin();
}

}  // namespace memplan
