#include "planner/other_versions.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "model_specs/job/trainer.hpp"
#include "simulator/analysis/known_failures.hpp"
#include "simulator/analysis/verdict.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

// Naming a version turns a doubt about the job as given into a certainty, which is no difference between the versions.
bool fits_safely(const Scenario& scenario, const std::vector<Hazard>& given) {
  const auto is_doubt = [&](const Hazard& hazard) {
    return hazard.severity == Severity::doubt || std::ranges::any_of(given, [&](const Hazard& known) {
             return known.id == hazard.id && known.severity == Severity::doubt;
           });
  };
  return std::ranges::all_of(hazards_of(scenario), is_doubt) && try_out(scenario).fits;
}

}  // namespace

void compare_versions(const Sources& sources, Report& report) {
  const std::vector<Versions> others = sources.trainer->other_versions(sources);
  const std::vector<Hazard> given = hazards_of(report.scenario);
  // A dataset's own order may fit where the worst order, which is tried here, does not.
  const bool is_safe = report.data ? fits_safely(resolve(sources), given) : report.verdict == Verdict::fits;
  std::vector<std::string> differing(others.size());
  std::vector<Task> tasks;
  for (std::size_t i = 0; i < others.size(); ++i) {
    tasks.emplace_back([&, i] {
      const auto& [library, version] = *others[i].begin();
      try {
        if (fits_safely(resolve(edited(sources, {.versions = others[i]})), given) == is_safe) return;
      } catch (const InputError&) {
        return;  // Nothing is known of the job there.
      }
      differing[i] = version == kNotInstalled ? "without " + library : fmt::format("with {} {}", library, version);
    });
  }
  run_all(tasks);
  std::erase(differing, "");
  if (differing.empty()) return;
  report.scenario.warnings.push_back(
      {"verdict_depends_on_versions",
       fmt::format("the verdict depends on the versions: the job {} {}", is_safe ? "would not safely run" : "would fit",
                   fmt::join(differing, ", or "))});
}

}  // namespace memplan
