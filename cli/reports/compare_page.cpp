#include "cli/reports/compare_page.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "cli/reports/charts.hpp"
#include "cli/reports/compare_words.hpp"
#include "cli/reports/cost_chart.hpp"
#include "cli/reports/html.hpp"
#include "cli/reports/html_report.hpp"
#include "cli/reports/job_summary.hpp"
#include "cli/reports/words.hpp"

namespace memplan {
namespace {

std::string list(const std::vector<std::string>& items) {
  std::string html;
  for (const std::string& item : items) html += "<li>" + escaped(printable(item)) + "</li>";
  return "<ul>" + html + "</ul>\n";
}

std::vector<std::string> job_facts(const Comparison& comparison) {
  const Market& market = comparison.market;
  std::vector<std::string> facts = {job_as_text(comparison.given, market.counts.size() == 1)};
  if (market.total_tokens) {
    facts.push_back(fmt::format("Tokens in the run: {}", grouped(std::llround(*market.total_tokens))));
  }
  if (market.deadline_hours) facts.push_back(fmt::format("Deadline: {:g} hours", *market.deadline_hours));
  return facts;
}

std::vector<std::string> prices(const Market& market) {
  std::vector<std::string> found;
  for (const Offer& offer : market.offers) {
    if (offer.price) {
      found.push_back(fmt::format("{}: {:g} for one device for an hour", offer.device.name, *offer.price));
    }
  }
  if (found.empty()) found.emplace_back("None was given.");
  return found;
}

std::string table(const Comparison& comparison) {
  const bool has_hours = comparison.market.total_tokens.has_value();
  Bytes largest = 0;
  for (const Offer& offer : comparison.market.offers) largest = std::max(largest, offer.device.total);
  std::string html = fmt::format(
      R"(<table><tr><th>Device</th><th class="n">Count</th>{}<th class="n">Tokens/s</th><th style="min-width:15em">Settings</th>)"
      R"(<th>Peak on a device</th><th class="n">Node's RAM</th></tr>)",
      has_hours ? R"(<th class="n">Hours</th><th class="n">Cost</th>)" : "");
  for (std::size_t i = 0; const Option& option : comparison.options) {
    html += fmt::format(R"(<tr{}><td style="min-width:7em">{}</td>{})",
                        comparison.recommended == i++ ? R"( style="background:#e6f4ee")" : "",
                        escaped(printable(option.offer.device.name)),
                        number(option.devices ? grouped(*option.devices) : ""));
    if (!option.plan) {
      html += R"(<td colspan="6">)" + escaped(printable(option.obstacle)) + "</td></tr>\n";
      continue;
    }
    const Report& report = option.plan->report;
    const std::string speed =
        report.speed ? roughly(report.speed->tokens_per_second) + (report.speed->unmeasured.empty() ? "" : "*") : "";
    html += (has_hours ? number(with_spread(option.hours)) + number(with_spread(option.cost)) : "") + number(speed) +
            cell(in_short(report.scenario.job)) + "<td>" + peak_bar(report, largest) + gib(report.peak.allocated) +
            "</td>" + number(gib(report.host.peak)) + "</tr>\n";
  }
  return html + "</table>\n" + legend() +
         "<p>* This speed is less certain: no published run has this device, or one of these settings.</p>\n";
}

}  // namespace

std::string options_as_html(const Comparison& comparison) {
  std::vector<std::string> advice = recommendation(comparison);
  std::string html = fmt::format("<h1>{}</h1>\n", escaped(printable(advice.front())));
  for (const std::string& sentence : std::span(advice).subspan(1)) {
    html += "<p>" + escaped(printable(sentence)) + "</p>\n";
  }
  std::vector<std::string> assumed = assumptions(comparison);
  for (const Warning& warning : comparison.given.warnings) assumed.push_back("Warning: " + warning.message);
  html += "<h2>The job</h2>\n" + list(job_facts(comparison)) + cost_chart(comparison) + "<h2>The options</h2>\n" +
          table(comparison) + "<h2>Prices</h2>\n" + list(prices(comparison.market)) + "<h2>Assumptions</h2>\n" +
          list(assumed);
  const Option& shown = comparison.options[comparison.recommended.value_or(0)];
  if (shown.plan) html += "<br>" + findings_as_html(shown.plan->report);
  return page(comparison.given.model.name, html);
}

}  // namespace memplan
