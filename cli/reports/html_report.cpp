#include "cli/reports/html_report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/reports/charts.hpp"
#include "cli/reports/job_summary.hpp"
#include "cli/reports/plan_text.hpp"
#include "cli/reports/text_report.hpp"
#include "cli/reports/words.hpp"

namespace memplan {
namespace {

constexpr std::size_t kTensorsShown = 15;

constexpr const char* kStyle = R"(
body{font:15px/1.45 system-ui,sans-serif;color:#1b1f24;background:#fff;max-width:1000px;margin:24px auto;padding:0 16px}
h1{font-size:22px;margin:0 0 4px}h2{font-size:16px;margin:24px 0 4px}p{margin:2px 0;overflow-wrap:anywhere}
.fits{color:#06714f}.tight{color:#8a5a00}.oom,.host_oom,.crash{color:#b3261e}
pre{font-size:13px;background:#f5f6f8;padding:10px 12px;white-space:pre-wrap;overflow-wrap:anywhere}
table{border-collapse:collapse;width:100%;font-size:13px}th{text-align:left}
td,th{padding:4px 8px;border-bottom:1px solid #e3e6ea}td{overflow-wrap:anywhere}.n{text-align:right;white-space:nowrap}
i{display:inline-block;width:10px;height:10px;margin-right:5px}.legend span{margin-right:9px;font-size:13px;display:inline-block}
svg{width:100%;font-size:12px}svg.bar{width:220px;display:block}text{paint-order:stroke;stroke:#fffb;stroke-width:3px}
.grid{stroke:#e3e6ea}.capacity{stroke:#b3261e;stroke-dasharray:6 4;stroke-width:1.5}.safe{fill:#009e7318}
polyline{fill:none;stroke:#0072b2;stroke-width:2}.phase{fill:#e3e6ea}.forward{fill:#cfe6f7}.backward{fill:#fbe3b8}.eval{fill:#d3ecd9}
.short{fill:#0072b2}.long{fill:#b3261e}
)";

std::string escaped(const std::string& text) {
  std::string html;
  for (const char letter : text) {
    html += letter == '&' ? "&amp;" : letter == '<' ? "&lt;" : letter == '>' ? "&gt;" : std::string(1, letter);
  }
  return html;
}

std::string page(const std::string& title, const std::string& body) {
  return fmt::format(R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>memplan: {}</title><style>{}</style>
{}</html>
)",
                     escaped(title), kStyle, body);
}

std::string cell(const std::string& text) { return "<td>" + escaped(text) + "</td>"; }
std::string number(const std::string& text) { return R"(<td class="n">)" + text + "</td>"; }
std::string swatch(Role role) {
  return fmt::format(R"(<i style="background:{}"></i>{})", colour_of(role), in_words(role));
}

std::string legend() {
  std::string html;
  for (std::size_t role = 0; role < kRoleCount; ++role) html += "<span>" + swatch(static_cast<Role>(role)) + "</span>";
  return R"(<p class="legend">)" + html + "</p>\n";
}

std::string tensor_table(const std::vector<TensorGroup>& groups) {
  std::string html =
      R"(<table><tr><th>Tensor</th><th>Module</th><th>Role</th><th class="n">Count</th><th class="n">Size</th></tr>)";
  TensorGroup rest;
  for (std::size_t i = 0; const TensorGroup& group : groups) {
    if (i++ < kTensorsShown) {
      html += fmt::format("<tr>{}{}<td>{}</td>{}{}</tr>\n", cell(group.tensor), cell(group.module), swatch(group.role),
                          number(grouped(group.count)), number(in_units(group.bytes)));
      continue;
    }
    rest.count += group.count;
    rest.bytes += group.bytes;
  }
  if (rest.count > 0) {
    html +=
        R"(<tr><td colspan="3">all others</td>)" + number(grouped(rest.count)) + number(in_units(rest.bytes)) + "</tr>";
  }
  return html + "</table>\n";
}

// Backquotes mark an operator's name.
std::string with_code(const std::string& text) {
  std::string html;
  for (bool is_code = false; const char letter : escaped(text)) {
    is_code ^= letter == '`';
    html += letter != '`' ? std::string(1, letter) : is_code ? "<code>" : "</code>";
  }
  return html;
}

std::string holder_table(const std::vector<PeakHolder>& holders) {
  std::string html =
      "<p>A tensor stays in memory while anything holds it. Each size is what would be freed if that "
      "holder let go.</p>\n"
      R"(<table><tr><th style="min-width:13em">Holder</th><th class="n">Size</th><th>Why</th></tr>)";
  for (const PeakHolder& holder : holders) {
    html +=
        "<tr>" + cell(holder.name) + number(in_units(holder.bytes)) + "<td>" + with_code(holder.why) + "</td></tr>\n";
  }
  return html + "</table>\n";
}

std::string job(const Scenario& scenario, bool has_ranks = true) {
  return "<p>" + escaped(job_as_text(scenario, has_ranks)) + "</p>\n";
}

std::string answer(const Report& report) {
  const std::string text = escaped(answer_as_text(report));
  const std::size_t first = text.find('\n');
  return fmt::format(R"(<h1 class="{}">{}</h1><p style="white-space:pre-line">{}</p>)", name_of(report.verdict),
                     text.substr(0, first), text.substr(first + 1));
}

std::string pictures(const Report& report) {
  const Breakdown breakdown = break_down(report);
  return "<h2>Memory over the step</h2>\n" + timeline_chart(breakdown, report) + legend() +
         "<h2>What holds the memory at the peak</h2>\n" + holder_table(report.peak.holders) +
         "<h2>Alive at the peak</h2>\n" + tensor_table(breakdown.at_peak) + "<h2>Memory against length</h2>\n" +
         length_chart(breakdown, report) +
         (report.data ? "<h2>The dataset against the limit</h2>\n" + dataset_chart(report) : "") + "<pre>" +
         escaped(facts_as_text(report)) + "</pre>\n";
}

constexpr const char* kPlanHeadings =
    R"(<th>Settings</th><th>Peak</th><th></th><th class="n">RAM</th><th class="n">Tokens/s</th>)";

std::string plan_cells(const Plan& plan, Bytes full_scale) {
  const Report& report = plan.report;
  std::string settings = in_short(report.scenario.job);
  if (!plan.lossy_keys.empty()) {
    settings += fmt::format("; changes what is learned: {}", fmt::join(plan.lossy_keys, ", "));
  }
  const std::string speed =
      report.speed ? roughly(report.speed->tokens_per_second) + (report.speed->unmeasured.empty() ? "" : "*") : "";
  return cell(settings) + "<td>" + peak_bar(report, full_scale) + "</td>" + number(gib(report.peak.allocated)) +
         number(gib(report.host.peak)) + number(speed);
}

std::string end_of_plans() {
  return "</table>\n" + legend() +
         "<p>Speed is an estimate. * No published run has this device, or one of these settings.</p>\n";
}

}  // namespace

std::string report_as_html(const Report& report) {
  return page(report.scenario.model.name, job(report.scenario) + answer(report) + pictures(report));
}

std::string plans_as_html(const Planning& planning) {
  const std::string changes = "<pre>" + escaped(changes_as_text(planning)) + "</pre>\n";
  const std::string& title = planning.given.model.name;
  if (planning.plans.empty()) {
    return page(title, job(planning.given) + R"(<h1 class="oom">No plan fits</h1>)" + changes +
                           (planning.nearest ? pictures(*planning.nearest) : ""));
  }
  const Report& best = planning.plans.front().report;
  std::string table = fmt::format("<h2>The plans</h2>\n<table><tr>{}</tr>\n", kPlanHeadings);
  for (const Plan& plan : planning.plans) {
    table += "<tr>" + plan_cells(plan, best.scenario.cluster.device.total) + "</tr>\n";
  }
  return page(title, job(planning.given) + answer(best) + changes + table + end_of_plans() + pictures(best));
}

std::string options_as_html(const Comparison& comparison) {
  const std::vector<Option>& options = comparison.options;
  Bytes largest = 0;
  const Report* first = nullptr;
  bool has_hours = false;
  for (const Option& option : options) {
    largest = std::max(largest, option.offer.device.total);
    if (first == nullptr && option.plan) first = &option.plan->report;
    has_hours |= option.hours.has_value();
  }
  std::string html =
      fmt::format(R"(<h1>The best plan on each device</h1><table><tr><th>Device</th><th class="n">Count</th>{}{}</tr>)",
                  kPlanHeadings, has_hours ? R"(<th class="n">Hours</th><th class="n">Cost</th>)" : "");
  const auto shown = [&](const std::optional<double>& value) {
    return has_hours ? number(value ? roughly(*value) : "") : "";
  };
  for (const Option& option : options) {
    html += R"(<tr><td style="min-width:9em">)" + escaped(printable(option.offer.device.name)) + "</td>" +
            number(option.devices ? grouped(*option.devices) : "");
    html += option.plan ? plan_cells(*option.plan, largest) + shown(option.hours) + shown(option.cost)
                        : R"(<td colspan="7">)" + escaped(printable(option.obstacle)) + "</td>";
    html += "</tr>\n";
  }
  return page("devices", job(comparison.given, !comparison.finds_fewest) + html + end_of_plans() +
                             (first != nullptr ? "<br>" + answer(*first) + pictures(*first) : ""));
}

}  // namespace memplan
