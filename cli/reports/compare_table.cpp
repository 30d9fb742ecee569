#include "cli/reports/compare_table.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/reports/compare_words.hpp"
#include "cli/reports/job_summary.hpp"
#include "cli/reports/words.hpp"

namespace memplan {
namespace {

// A spreadsheet would run a cell that starts like a formula.
std::string csv_text(const std::string& text) {
  std::string cell = printable(text);
  if (const std::size_t first = cell.find_first_not_of(' ');
      first != std::string::npos && cell.find_first_of("=+-@") == first) {
    cell.insert(0, "'");
  }
  std::string quoted;
  for (const char letter : cell) quoted += letter == '"' ? "\"\"" : std::string(1, letter);
  return '"' + quoted + '"';
}

std::string csv_number(const std::optional<double>& number) { return number ? fmt::format("{:.6g}", *number) : ""; }

// A table of many devices has only the best row of each, and the one that is recommended.
std::vector<const Option*> shown_options(const Comparison& comparison) {
  constexpr std::size_t kMostRows = 40;
  std::vector<const Option*> shown;
  std::set<std::string> devices;
  for (std::size_t i = 0; const Option& option : comparison.options) {
    const bool is_first = devices.insert(option.offer.device.name).second;
    if (comparison.recommended == i++ || is_first || comparison.options.size() <= kMostRows) shown.push_back(&option);
  }
  return shown;
}

std::string table(const Comparison& comparison, const std::vector<const Option*>& options) {
  const bool has_hours = comparison.market.total_tokens.has_value();
  const bool has_cost = std::ranges::any_of(options, [](const Option* option) { return option->cost.has_value(); });
  const auto totals = [&](const std::string& hours, const std::string& cost) {
    return (has_hours ? fmt::format("{:>22}", hours) : "") + (has_cost ? fmt::format("{:>25}", cost) : "");
  };
  constexpr auto kRow = "{:18}{:>8}{:>11}{:1}{}{:>12}  {}";
  std::string text = line(kRow, "device", "devices", "tokens/s", "", totals("hours", "cost"), "node's RAM", "settings");
  for (const Option* option : options) {
    const std::string count = option->devices ? grouped(*option->devices) : "-";
    if (!option->plan) {
      text += line("{:18}{:>8}  {}", option->offer.device.name, count, option->obstacle);
      continue;
    }
    const Report& report = option->plan->report;
    text += line(kRow, option->offer.device.name, count,
                 option->tokens_per_second ? roughly(*option->tokens_per_second) : "-",
                 report.speed && !report.speed->unmeasured.empty() ? "*" : "",
                 totals(with_spread(option->hours), with_spread(option->cost)), gib(report.host.peak),
                 in_short(report.scenario.job));
  }
  return text;
}

std::string csv_spread(const std::optional<double>& estimate) {
  return estimate ? csv_number(spread_of(*estimate).low) + ',' + csv_number(spread_of(*estimate).high) : ",";
}

}  // namespace

std::string options_as_text(const Comparison& comparison) {
  std::string text = job_as_text(comparison.given, comparison.market.counts.size() == 1);
  for (const std::string& sentence : recommendation(comparison)) text += line("{}", sentence);
  const std::vector<const Option*> shown = shown_options(comparison);
  text += '\n' + table(comparison, shown) + '\n';
  if (shown.size() < comparison.options.size()) {
    text += line("This is the best row of each device; --csv lists all {}.", comparison.options.size());
  }
  for (const std::string& sentence : assumptions(comparison)) text += line("{}", sentence);
  return text + "* This speed is less certain: no published run has this device, or one of these settings.\n" +
         warnings_as_text(comparison.given);
}

std::string options_as_csv(const Comparison& comparison) {
  const std::vector<Option>& options = comparison.options;
  std::string text =
      "device,devices,headroom_gib,host_gib,tokens_per_second,hours,cost,plan,packages,unmeasured,obstacle,"
      "global_batch,hours_low,hours_high,cost_low,cost_high,recommended\n";
  for (std::size_t i = 0; const Option& option : options) {
    const std::string end = fmt::format(",{},{},{},{}\n", comparison.global_batch, csv_spread(option.hours),
                                        csv_spread(option.cost), comparison.recommended == i++ ? "yes" : "");
    text += csv_text(option.offer.device.name) + ',' + (option.devices ? std::to_string(*option.devices) : "");
    if (!option.plan) {
      text += ",,,,,,,,," + csv_text(option.obstacle) + end;
      continue;
    }
    const Report& report = option.plan->report;
    text += fmt::format(",{:.2f},{:.2f},{},{},{},{},\"{}\",{},", in_gib(report.headroom()), in_gib(report.host.peak),
                        csv_number(option.tokens_per_second), csv_number(option.hours), csv_number(option.cost),
                        csv_text(in_short(report.scenario.job)), fmt::join(option.plan->packages, " "),
                        csv_text(fmt::format("{}", fmt::join(report.speed.value_or(Speed()).unmeasured, "; ")))) +
            end;
  }
  return text;
}

}  // namespace memplan
