#include "cli/reports/explore_text.hpp"

#include <fmt/ranges.h>

#include <filesystem>

#include "cli/reports/job_summary.hpp"
#include "cli/reports/plan_text.hpp"
#include "cli/reports/words.hpp"

namespace memplan {
namespace {

std::string heading(const Scenario& given) {
  const Cluster& cluster = given.cluster;
  return line("Fine-tuning {} with {} on {}, with {} of RAM{}", given.model.name, given.trainer->name(),
              devices_in_words(cluster.ranks, cluster.device.name), gib(cluster.host_memory.value_or(0)),
              cluster.host_memory_is_assumed ? " (assumed; --host-memory gives yours)" : "");
}

std::string table(const Exploration& found) {
  const bool is_timed = found.given.cluster.device.rates.are_known;
  const auto row = [&](const std::string& title, const auto& cell_of) {
    std::string cells;
    for (const Reach& reach : found.methods) cells += fmt::format("{:>14}", cell_of(reach));
    return line("{:28}{}", title, cells);
  };
  const auto at_longest = [&](const std::string& title, const auto& of) {
    return row(title, [&](const Reach& reach) { return reach.longest ? of(reach.longest->report) : "-"; });
  };
  const Count usual = found.given.job.cutoff;
  const auto at_usual = [&](const std::string& title, const auto& of) {
    return row(title, [&](const Reach& reach) {
      return reach.starter && reach.max_tokens() >= usual ? of(*reach.starter) : "-";
    });
  };
  return row("", [](const Reach& reach) { return in_words(reach.method); }) +
         row(fmt::format("Samples of {} tokens", grouped(usual)),
             [&](const Reach& reach) { return reach.max_tokens() >= usual ? "fit" : "do not fit"; }) +
         at_usual("  tokens/s",
                  [&](const Outline& outline) { return is_timed ? roughly(outline.tokens_per_second) : "-"; }) +
         at_usual("  RAM", [](const Outline& outline) { return gib(outline.host); }) +
         at_longest("Longest sample, in tokens",
                    [](const Report& report) { return grouped(report.scenario.job.cutoff); }) +
         at_longest(
             "  tokens/s",
             [](const Report& report) { return report.speed ? roughly(report.speed->tokens_per_second) : "-"; }) +
         at_longest("  RAM", [](const Report& report) { return gib(report.host.peak); });
}

std::string settings(const Reach& reach, const Scenario& given) {
  if (!reach.longest) {
    const std::string more =
        reach.fewest_devices
            ? fmt::format("; {} would do", devices_in_words(*reach.fewest_devices, given.cluster.device.name))
            : "";
    return line("No {}: {}{}", in_words(reach.method), reach.obstacle, more);
  }
  const Scenario& longest = reach.longest->report.scenario;
  const auto at = [](const Job& job, const char* remark) {
    return line("  at {} tokens{}: {}", grouped(job.cutoff), remark, in_short(job));
  };
  std::string text = line("Settings for {}{}:", in_words(reach.method), pins_in_words(*reach.longest));
  if (reach.starter && reach.starter->scenario.job.cutoff < longest.job.cutoff) {
    text += at(reach.starter->scenario.job, "");
  }
  return text +
         at(longest.job, longest.job.cutoff == longest.model.context_length ? ", the model's whole context" : "");
}

}  // namespace

std::string exploration_as_text(const Exploration& found, const Reach* chosen,
                                const std::vector<std::string>& written) {
  std::string text = heading(found.given) + '\n' + table(found) + '\n';
  for (const Reach& reach : found.methods) text += settings(reach, found.given);
  text += '\n' + line("{}", speed_caveat());
  if (chosen == nullptr || !chosen->starter) return text + warnings_as_text(found.given);
  const Scenario& starter = chosen->starter->scenario;
  text += warnings_as_text(starter);
  if (written.empty()) {
    return text + line("hint: --out DIR writes a {} config that trains on demo data; --method chooses another method",
                       in_words(chosen->method));
  }
  const std::filesystem::path folder = std::filesystem::path(written.front()).parent_path();
  return text + line("Wrote a {} config: {}", in_words(chosen->method), fmt::join(written, ", ")) +
         line("Next, install what {} lists, and start {} with sh.", (folder / "requirements.txt").string(),
              (folder / "launch.sh").string()) +
         line("Once you have put your own data into {}, `memplan plan` checks it again.", written.front());
}

}  // namespace memplan
