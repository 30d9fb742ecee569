#include "cli/reports/trade_offs_text.hpp"

#include <fmt/ranges.h>

#include "cli/reports/words.hpp"

namespace memplan {
namespace {

std::string speed_of(const Outline& outline) {
  return outline.scenario.cluster.device.rates.are_known ? roughly(outline.tokens_per_second) : "-";
}

std::string cutoffs(const Planning& planning) {
  if (planning.cutoffs.empty()) return "";
  const bool has_data = planning.cutoffs.front().samples_cut.has_value();
  const auto row = [&](const std::string& cutoff, const std::string& samples, const std::string& tokens,
                       const std::string& epoch, const std::string& speed, const std::string& settings) {
    return line("  {:>10}{}{:>10}  {}", cutoff,
                has_data ? fmt::format("{:>13}{:>12}{:>11}", samples, tokens, epoch) : "", speed, settings);
  };
  std::string text =
      "\nWhat a shorter cutoff would give:\n" +
      row(planning.given.key_of(Setting::cutoff), "samples cut", "tokens cut", "an epoch", "tokens/s", "settings");
  for (const CutoffTrade& trade : planning.cutoffs) {
    const bool is_timed = trade.outline.scenario.cluster.device.rates.are_known;
    text += row(grouped(trade.cutoff), grouped(trade.samples_cut.value_or(0)),
                percent(trade.share_of_tokens_cut.value_or(0)),
                is_timed ? duration(trade.seconds_per_epoch.value_or(0)) : "-", speed_of(trade.outline),
                in_short(trade.outline.scenario.job));
  }
  return text;
}

std::string prospects(const Planning& planning) {
  if (planning.prospects.empty()) return "";
  std::string text = "\nWhat --allow would give, at full length:\n";
  for (const auto& [allowances, outline] : planning.prospects) {
    std::vector<std::string_view> names;
    names.reserve(allowances.size());
    for (const Allowance allowance : allowances) names.push_back(name_of(allowance));
    const std::string option = fmt::format("--allow {}", fmt::join(names, ","));
    if (!outline) {
      text += line("  {:27}does not fit either", option);
      continue;
    }
    const bool is_timed = outline->scenario.cluster.device.rates.are_known;
    text += line("  {:27}fits{}, with {} of RAM: {}", option,
                 is_timed ? fmt::format(" at about {} tokens/s", speed_of(*outline)) : "", gib(outline->host),
                 in_short(outline->scenario.job));
  }
  return text;
}

}  // namespace

std::string trade_offs_as_text(const Planning& planning) { return cutoffs(planning) + prospects(planning); }

}  // namespace memplan
