#include "cli/reports/compare_table.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/reports/job_summary.hpp"
#include "cli/reports/words.hpp"
#include "model_specs/hardware/speed_constants.hpp"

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

std::optional<double> tokens_per_second(const Report& report) {
  return report.speed ? std::optional(report.speed->tokens_per_second) : std::nullopt;
}

}  // namespace

std::string options_as_text(const Comparison& comparison) {
  const std::vector<Option>& options = comparison.options;
  const bool has_hours = std::ranges::any_of(options, [](const Option& option) { return option.hours.has_value(); });
  const bool has_cost = std::ranges::any_of(options, [](const Option& option) { return option.cost.has_value(); });
  const auto totals = [&](const std::string& hours, const std::string& cost) {
    return (has_hours ? fmt::format("{:>9}", hours) : "") + (has_cost ? fmt::format("{:>10}", cost) : "");
  };
  const auto shown = [](const std::optional<double>& number) { return number ? roughly(*number) : "-"; };
  constexpr auto kRow = "{:18}{:>8}{:>11}{:>12}{:>11}{:1}{}  {}";
  std::string text =
      job_as_text(comparison.given, !comparison.finds_fewest) + '\n' +
      line(kRow, "device", "devices", "headroom", "node's RAM", "tokens/s", "", totals("hours", "cost"), "plan");
  std::set<std::string> pins;
  for (const Option& option : options) {
    if (!option.plan) {
      text += line("{:18}{:>8}  {}", option.offer.device.name, "-", option.obstacle);
      continue;
    }
    const Report& report = option.plan->report;
    const Cluster& cluster = report.scenario.cluster;
    for (const Change& change : option.plan->changes) {
      if (change.key.starts_with("stack.")) {
        pins.insert(change.key.substr(change.key.find('.') + 1) + ' ' + Json::parse(change.after).get<std::string>());
      }
    }
    text += line(kRow, cluster.device.name, cluster.ranks, gib(report.headroom()), gib(report.host.peak),
                 shown(tokens_per_second(report)), report.speed && !report.speed->unmeasured.empty() ? "*" : "",
                 totals(shown(option.hours), shown(option.cost)), in_short(report.scenario.job));
  }
  return text + '\n' +
         line("Speed is an estimate: within {:.0f}% of half the published runs, and {:.0f}% of nine in ten.",
              100 * speed_fit().error_median, 100 * speed_fit().error_p90) +
         "* None of those has this device, or one of the plan's settings.\n" +
         (comparison.given.cluster.host_memory_is_assumed
              ? "Each node is assumed to have the RAM that `memplan devices` shows; --host-memory gives yours.\n"
              : "") +
         (pins.empty() ? "" : line("These plans need {}.", fmt::join(pins, ", "))) + warnings_as_text(comparison.given);
}

std::string options_as_csv(const Comparison& comparison) {
  const std::vector<Option>& options = comparison.options;
  std::string text =
      "device,devices,headroom_gib,host_gib,tokens_per_second,hours,cost,plan,packages,unmeasured,obstacle\n";
  for (const Option& option : options) {
    text += csv_text(option.offer.device.name) + ',' + (option.devices ? std::to_string(*option.devices) : "");
    if (!option.plan) {
      text += ",,,,,,,,," + csv_text(option.obstacle) + '\n';
      continue;
    }
    const Report& report = option.plan->report;
    text += fmt::format(",{:.2f},{:.2f},{},{},{},{},\"{}\",{},\n", in_gib(report.headroom()), in_gib(report.host.peak),
                        csv_number(tokens_per_second(report)), csv_number(option.hours), csv_number(option.cost),
                        csv_text(in_short(report.scenario.job)), fmt::join(option.plan->packages, " "),
                        csv_text(fmt::format("{}", fmt::join(report.speed.value_or(Speed()).unmeasured, "; "))));
  }
  return text;
}

}  // namespace memplan
