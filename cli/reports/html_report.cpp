#include "cli/reports/html_report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/reports/charts.hpp"
#include "cli/reports/html.hpp"
#include "cli/reports/job_summary.hpp"
#include "cli/reports/plan_text.hpp"
#include "cli/reports/run_text.hpp"
#include "cli/reports/text_report.hpp"
#include "cli/reports/words.hpp"

namespace memplan {
namespace {

constexpr std::size_t kTensorsShown = 15;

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

std::string job(const Scenario& scenario) { return "<p>" + escaped(job_as_text(scenario)) + "</p>\n"; }

std::string answer(const Report& report) {
  const std::string text = escaped(answer_as_text(report));
  const std::size_t first = text.find('\n');
  return fmt::format(R"(<h1 class="{}">{}</h1><p style="white-space:pre-line">{}</p>)", name_of(report.verdict),
                     text.substr(0, first), text.substr(first + 1));
}

std::string long_run(const Report& report) {
  const std::string text = run_as_text(report);
  if (!report.run || text.empty()) return "";
  return "<h2>Memory over the run</h2>\n" + run_chart(*report.run, report.scenario.cluster) +
         R"(<p style="white-space:pre-line">)" + escaped(text) + "</p>\n";
}

std::string pictures(const Report& report) {
  const std::string facts = "<pre>" + escaped(facts_as_text(report)) + "</pre>\n";
  if (report.peak.holders.empty()) return facts;  // An export on the host puts nothing on the device.
  const Breakdown breakdown = break_down(report);
  return "<h2>Memory over the step</h2>\n" + timeline_chart(breakdown, report) + legend() + long_run(report) +
         "<h2>What holds the memory at the peak</h2>\n" + holder_table(report.peak.holders) +
         "<h2>Alive at the peak</h2>\n" + tensor_table(breakdown.at_peak) + "<h2>Memory against length</h2>\n" +
         length_chart(breakdown, report) +
         (report.data ? "<h2>The dataset against the limit</h2>\n" + dataset_chart(report) : "") + facts;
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
  return "</table>\n" + legend() + "<p>" + speed_caveat() +
         " * No published run has this device, or one of these settings.</p>\n";
}

}  // namespace

std::string report_as_html(const Report& report) {
  return page(report.scenario.model.name, job(report.scenario) + findings_as_html(report));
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

std::string findings_as_html(const Report& report) { return answer(report) + pictures(report); }

}  // namespace memplan
