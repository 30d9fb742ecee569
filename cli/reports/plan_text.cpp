#include "cli/reports/plan_text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>

#include "cli/reports/dataset_text.hpp"
#include "cli/reports/job_summary.hpp"
#include "cli/reports/text_report.hpp"
#include "cli/reports/trade_offs_text.hpp"
#include "cli/reports/words.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/analysis/known_failures.hpp"

namespace memplan {
namespace {

std::string as_caveat(const std::vector<std::string>& unmeasured) {
  return unmeasured.empty() ? "" : fmt::format(" (less certain: no published run has {})", fmt::join(unmeasured, ", "));
}

std::string as_note(const Effect& effect) {
  const std::string memory = std::abs(effect.saved) < kGiB / 20 ? "needs the same memory"
                             : effect.saved > 0                 ? "saves " + gib(effect.saved)
                                                                : "needs " + gib(-effect.saved) + " more";
  return line("      {}; {}{}", memory, as_speed(effect.speed_ratio), as_caveat(effect.unmeasured));
}

std::string as_diff(const Change& change, const Plan& plan) {
  const auto& [key, before, after, is_stock] = change;
  return line("  {}: {}{}{}", key, before == "null" ? "" : before + " → ", after == "null" ? "removed" : after,
              std::ranges::count(plan.lossy_keys, key) > 0 ? "  (changes what is learned)" : "");
}

std::string as_diff(const std::vector<Change>& changes, const Plan& plan) {
  std::string text;
  for (const Change& change : changes) text += change.is_stock ? "" : as_diff(change, plan);
  const auto stock = std::ranges::count_if(changes, &Change::is_stock);
  if (stock == 0) return text;
  return text + line("  and {} more of DeepSpeed's keys, with their usual values for ZeRO-{}", stock,
                     plan.report.scenario.job.zero_stage());
}

std::string as_diff(const Plan& plan, const Scenario& given) {
  std::string text;
  std::vector<Change> unshown = plan.changes;
  for (const Effect& effect : plan.effects) {
    const auto is_explained = [&](const Change& change) { return std::ranges::count(effect.keys, change.key) > 0; };
    std::vector<Change> explained;
    std::ranges::copy_if(unshown, std::back_inserter(explained), is_explained);
    if (std::erase_if(unshown, is_explained) > 0) text += as_diff(explained, plan) + as_note(effect);
  }
  text += as_diff(unshown, plan);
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
  std::string text =
      fmt::format("needs {} on the device and {} of RAM", gib(report.peak.allocated), gib(report.host.peak));
  if (report.speed && best.report.speed) {
    text += "; " + as_speed(report.speed->tokens_per_second / best.report.speed->tokens_per_second) +
            as_caveat(unmeasured_differences(report.scenario, best.report.scenario));
  }
  if (!plan.packages.empty()) text += fmt::format("; install {}", fmt::join(plan.packages, ", "));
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
    text = line("No plan fits. These settings come nearest, with samples of only {} tokens: {}",
                grouped(nearest->scenario.tokens.value_or(job.cutoff)), in_short(job)) +
           shortfall_as_text(*nearest);
  }
  const auto crashes = [](const Hazard& hazard) { return hazard.severity == Severity::crash; };
  if (!planning.nearest && std::ranges::any_of(hazards_of(planning.given), crashes)) {
    return text + "hint: memplan found no change that ends the crash; correct it, and plan again\n";
  }
  return text + (planning.fewest_devices
                     ? more_devices(planning)
                     : "hint: more of these devices would not help; try larger ones, or more RAM\n");
}

}  // namespace

std::string pins_in_words(const Plan& plan) {
  constexpr std::string_view kPin = "stack.";
  std::vector<std::string> pins;
  for (const Change& change : plan.changes) {
    if (!change.key.starts_with(kPin)) continue;
    pins.push_back(change.key.substr(kPin.size()) + ' ' + Json::parse(change.after).get<std::string>());
  }
  return pins.empty() ? "" : fmt::format(" with {}", fmt::join(pins, " and "));
}

std::string changes_as_text(const Planning& planning) {
  std::string crashes;
  for (const Hazard& hazard : hazards_of(planning.given)) {
    if (hazard.severity == Severity::crash) crashes += line("As it is, the job crashes: {}", hazard.message);
  }
  for (const Warning& warning : planning.given.warnings) {
    const auto keeps_it = [&] {
      return std::ranges::count(planning.plans.front().report.scenario.warnings, warning.id, &Warning::id) > 0;
    };
    const bool is_shown_later = planning.plans.empty() ? planning.nearest.has_value() : keeps_it();
    if (warning.id == "experts_not_quantized" && !is_shown_later) crashes += line("In this job, {}", warning.message);
  }
  if (planning.plans.empty()) return crashes + no_plan(planning) + trade_offs_as_text(planning);
  const Plan& best = planning.plans.front();
  const Job& job = best.report.scenario.job;
  const std::string diff = as_diff(best, planning.given);
  const char* unchanged = crashes.empty() && best.packages.empty()
                              ? "The job needs no change.\n"
                              : "Its settings need no change; start it with the plan's launch.sh.\n";
  std::string text = diff.empty() ? unchanged : line("Plan: {}", in_short(job)) + diff;
  if (!best.packages.empty()) text += line("It needs these installed: {}", fmt::join(best.packages, ", "));
  if (job.cutoff >= planning.given.job.cutoff || job.packs != planning.given.job.packs) {
    return crashes + text + trade_offs_as_text(planning);
  }
  text += "Nothing fits at full length, so longer samples are cut.\n";
  if (planning.given.data) text += longest_samples_as_text(*planning.given.data, job.cutoff);
  if (const Count longer = planning.plans.back().report.scenario.job.cutoff; longer > job.cutoff) {
    text +=
        line("This cutoff is safe however the job is launched. With the plan's launch.sh, --goal length reaches {}.",
             grouped(longer));
  }
  return crashes + text + trade_offs_as_text(planning);
}

std::string plans_as_text(const Planning& planning, const std::vector<std::string>& written) {
  std::string text = job_as_text(planning.given) + changes_as_text(planning);
  if (planning.plans.empty()) return text;
  const Plan& best = planning.plans.front();
  text += '\n' + findings_as_text(best.report);
  if (planning.plans.size() > 1) text += "\nThese fit too:\n";
  for (std::size_t i = 1; i < planning.plans.size(); ++i) text += as_alternative(planning.plans[i], best);
  text += '\n' + more_devices(planning);
  if (written.empty()) {
    return text + "hint: --out DIR writes the files that run this plan; --keep KEY leaves a setting as it is\n";
  }
  text += line("Wrote {}", fmt::join(written, ", "));
  for (const std::string& key : best.sources.trainer->keys_to_add(best.sources)) {
    text += line("hint: set {} in train.yaml before you launch it", key);
  }
  return text;
}

}  // namespace memplan
