#include "cli/reports/plan_text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "cli/reports/job_summary.hpp"
#include "cli/reports/text_report.hpp"
#include "cli/reports/words.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/analysis/known_failures.hpp"

namespace memplan {
namespace {

std::string as_speed(double ratio) {
  if (std::abs(ratio - 1) < 0.005) return "as fast";
  if (ratio >= 2) return fmt::format("{:.1f} times as fast", ratio);
  return fmt::format("{:.0f}% {}", 100 * std::abs(ratio - 1), ratio > 1 ? "faster" : "slower");
}

std::string as_caveat(const std::vector<std::string>& unmeasured) {
  return unmeasured.empty() ? "" : fmt::format(" (no published run has {})", fmt::join(unmeasured, ", "));
}

std::string as_note(const Effect& effect) {
  const std::string memory = std::abs(effect.saved) < kGiB / 20
                                 ? "the same peak"
                                 : (effect.saved > 0 ? "saves " : "takes ") + gib(std::abs(effect.saved));
  return line("      {}; {}{}", memory, as_speed(effect.speed_ratio), as_caveat(effect.unmeasured));
}

std::string as_diff(const Change& change, const Plan& plan) {
  const auto& [key, before, after] = change;
  return line("  {}: {}{}{}", key, before == "null" ? "" : before + " → ", after == "null" ? "removed" : after,
              std::ranges::count(plan.lossy_keys, key) > 0 ? "  (changes what is learned)" : "");
}

std::string as_diff(const Plan& plan, const Scenario& given) {
  std::string text;
  std::vector<Change> unshown = plan.changes;
  for (const Effect& effect : plan.effects) {
    const auto is_explained = [&](const Change& change) { return std::ranges::count(effect.keys, change.key) > 0; };
    for (const Change& change : unshown) {
      if (is_explained(change)) text += as_diff(change, plan);
    }
    if (std::erase_if(unshown, is_explained) > 0) text += as_note(effect);
  }
  for (const Change& change : unshown) text += as_diff(change, plan);
  const std::string variable = allocator_variable(given.cluster.device.platform);
  if (const auto set = plan.sources.environment.find(variable); set != plan.sources.environment.end()) {
    text += line("  export {}={}", variable, set->second);
  }
  if (plan.report.scenario.job.megatron() && !given.job.megatron()) {
    text += line("  export {}=1", given.key_of(Setting::megatron));
  }
  return text;
}

std::string as_alternative(const Plan& plan, const Plan& best) {
  const Report& report = plan.report;
  std::string text = fmt::format("{} and {} of RAM", gib(report.peak.allocated), gib(report.host.peak));
  if (report.speed && best.report.speed) {
    text += "; " + as_speed(report.speed->tokens_per_second / best.report.speed->tokens_per_second) +
            as_caveat(unmeasured_differences(report.scenario, best.report.scenario));
  }
  if (!plan.packages.empty()) text += fmt::format("; needs {}", fmt::join(plan.packages, ", "));
  std::string lossy;
  for (const Change& change : plan.changes) {
    if (std::ranges::count(plan.lossy_keys, change.key) > 0 || change.key.starts_with("stack.")) {
      lossy += "    " + as_diff(change, plan);
    }
  }
  return line("  {}", in_short(report.scenario.job)) + line("      {}", text) + lossy;
}

std::string more_devices(const Planning& planning) {
  if (!planning.fewest_devices) return "";
  return line("hint: {} × {} would run the job at full length", *planning.fewest_devices,
              planning.given.cluster.device.name);
}

std::string no_plan(const Planning& planning) {
  std::string text = "No plan fits.\n";
  if (const std::optional<Report>& nearest = planning.nearest) {
    const Job& job = nearest->scenario.job;
    text = line("No plan fits. The nearest, with samples of {} tokens: {}",
                grouped(nearest->scenario.tokens.value_or(job.cutoff)), in_short(job)) +
           shortfall_as_text(*nearest);
  }
  const auto crashes = [](const Hazard& hazard) { return hazard.severity == Severity::crash; };
  if (!planning.nearest && std::ranges::any_of(hazards_of(planning.given), crashes)) {
    return text + "hint: memplan found no change that ends the crash; correct it, and plan again\n";
  }
  return text + (planning.fewest_devices
                     ? more_devices(planning)
                     : "hint: more of these devices would not help; try larger ones, more RAM, or --allow\n");
}

}  // namespace

std::string changes_as_text(const Planning& planning) {
  std::string crashes;
  for (const Hazard& hazard : hazards_of(planning.given)) {
    if (hazard.severity == Severity::crash) crashes += line("As it is, the job crashes: {}", hazard.message);
  }
  if (planning.plans.empty()) return crashes + no_plan(planning);
  const Plan& best = planning.plans.front();
  const Job& job = best.report.scenario.job;
  const std::string diff = as_diff(best, planning.given);
  const char* unchanged = crashes.empty() && best.packages.empty()
                              ? "The job needs no change.\n"
                              : "Its settings need no change; start it with the plan's launch.sh.\n";
  std::string text = diff.empty() ? unchanged : line("Plan: {}", in_short(job)) + diff;
  if (!best.packages.empty()) text += line("It needs these installed: {}", fmt::join(best.packages, ", "));
  if (job.cutoff >= planning.given.job.cutoff) return crashes + text;
  text += "Nothing fits at full length, so longer samples are cut.\n";
  if (const Count longer = planning.plans.back().report.scenario.job.cutoff; longer > job.cutoff) {
    text += line("This cutoff holds with or without expandable segments; with them, --goal length reaches {}.",
                 grouped(longer));
  }
  return crashes + text;
}

std::string plans_as_text(const Planning& planning, const std::vector<std::string>& written) {
  std::string text = job_as_text(planning.given) + changes_as_text(planning);
  if (planning.plans.empty()) return text;
  const Plan& best = planning.plans.front();
  text += '\n' + findings_as_text(best.report);
  if (planning.plans.size() > 1) text += "\nThese fit too:\n";
  for (std::size_t i = 1; i < planning.plans.size(); ++i) text += as_alternative(planning.plans[i], best);
  text += '\n' + more_devices(planning);
  if (written.empty()) return text + "hint: --out DIR writes the files to run; --keep KEY rules a change out\n";
  text += line("Wrote {}", fmt::join(written, ", "));
  for (const std::string& key : best.sources.trainer->keys_to_add(best.sources)) {
    text += line("hint: set {} in train.yaml before you launch it", key);
  }
  return text;
}

}  // namespace memplan
