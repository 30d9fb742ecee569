#include "planner/other_versions.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "model_specs/job/trainer.hpp"
#include "simulator/analysis/check.hpp"
#include "simulator/analysis/known_failures.hpp"
#include "simulator/analysis/verdict.hpp"
#include "support/run_all.hpp"

namespace memplan {
namespace {

// Naming a version turns a doubt about the job as given into a certainty, which is no difference between the versions.
bool is_safe_from_hazards(const Scenario& scenario, const std::vector<Hazard>& given) {
  return std::ranges::all_of(hazards_of(scenario), [&](const Hazard& hazard) {
    return hazard.severity == Severity::doubt || std::ranges::any_of(given, [&](const Hazard& known) {
             return known.id == hazard.id && known.severity == Severity::doubt;
           });
  });
}

// Only a warning rests on the answer.
bool fits_safely(const Scenario& scenario, const std::vector<Hazard>& given) {
  if (!is_safe_from_hazards(scenario, given)) return false;
  const std::optional<bool> fits = fits_by_first_layers(scenario);
  return fits ? *fits : try_out(scenario).fits;
}

struct OtherVersion {
  std::string words;
  std::optional<bool> is_safe;  // Nothing is known of a job that is refused there.
};

std::vector<OtherVersion> try_other_versions(const Sources& sources, const std::vector<Hazard>& given) {
  const std::vector<Versions> others = sources.trainer->other_versions(sources);
  std::vector<OtherVersion> found(others.size());
  run_each(others.size(), [&](std::size_t i) {
    const auto& [library, version] = *others[i].begin();
    found[i].words = version == kNotInstalled ? "without " + library : fmt::format("with {} {}", library, version);
    try {
      found[i].is_safe = fits_safely(resolve(edited(sources, {.versions = others[i]})), given);
    } catch (const InputError&) {
      return;
    }
  });
  return found;
}

}  // namespace

Report check_across_versions(const Sources& sources) {
  const Scenario scenario = resolve(sources);
  const std::vector<Hazard> given = hazards_of(scenario);
  Report report;
  std::vector<OtherVersion> others;
  run_all({[&] { report = check(scenario); }, [&] { others = try_other_versions(sources, given); }});
  // A dataset's own order may fit where the worst order, which is tried here, does not.
  const bool is_safe = report.data ? fits_safely(scenario, given) : report.verdict == Verdict::fits;
  std::vector<std::string> differing;
  for (const OtherVersion& other : others) {
    if (other.is_safe == !is_safe) differing.push_back(other.words);
  }
  if (differing.empty()) return report;
  report.scenario.warnings.push_back(
      {"verdict_depends_on_versions",
       fmt::format("the verdict depends on the versions: the job {} {}", is_safe ? "would not safely run" : "would fit",
                   fmt::join(differing, ", or "))});
  return report;
}

}  // namespace memplan
