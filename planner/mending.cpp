#include "planner/mending.hpp"

#include <algorithm>
#include <utility>

#include "planner/edits.hpp"
#include "simulator/analysis/known_failures.hpp"

namespace memplan {
namespace {

std::vector<Sources> on_other_versions(const Sources& sources, const Pins& pins) {
  std::vector<Sources> found;
  for (const Versions& versions : sources.trainer->other_versions(sources)) {
    const Sources other = edited(sources, {.versions = versions});
    if (versions.begin()->second != kNotInstalled && pins.allow(sources, other) && runs(other)) found.push_back(other);
  }
  return found;
}

}  // namespace

std::optional<Sources> mended(const Sources& sources, const Pins& pins) try {
  const std::vector<Hazard> hazards = hazards_of(resolve(sources));
  if (hazards.empty()) return sources;
  Sources best = sources;
  for (const Hazard& hazard : hazards) {
    Sources next = edited(best, {.mended_hazard = hazard.id});
    if (pins.allow(best, next)) best = std::move(next);
  }
  const auto is_doubt = [](const Hazard& hazard) { return hazard.severity == Severity::doubt; };
  return std::ranges::all_of(hazards_of(resolve(best)), is_doubt) ? std::optional(best) : std::nullopt;
} catch (const InputError&) {
  return std::nullopt;
}

std::optional<Sources> on_working_versions(const Sources& sources, const Pins& pins) {
  if (!runs(sources) || mended(sources, pins)) return std::nullopt;
  for (const Sources& other : on_other_versions(sources, pins)) {
    if (mended(other, pins)) return other;
  }
  return std::nullopt;
}

std::vector<Sources> on_leaner_versions(const Sources& sources, const Pins& pins) {
  const Behaviour& own = sources.stack.behaviour;
  bool lacks_flash =
      own.flash_attention_crashes && sources.hardware.device.has_flash_attention && !pins.holds(Setting::attention);
  bool gathers_frozen = own.holds_recomputed_frozen_weights && pins.holds(Setting::reentrant_checkpoints);
  std::vector<Sources> found;
  for (const Sources& other : on_other_versions(sources, pins)) {
    const Behaviour& behaviour = other.stack.behaviour;
    if ((!behaviour.flash_attention_crashes && std::exchange(lacks_flash, false)) ||
        (!behaviour.holds_recomputed_frozen_weights && std::exchange(gathers_frozen, false))) {
      found.push_back(other);
    }
  }
  return found;
}

}  // namespace memplan
