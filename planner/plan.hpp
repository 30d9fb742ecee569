#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"
#include "planner/constraints.hpp"
#include "planner/trade_offs.hpp"
#include "simulator/analysis/report.hpp"

namespace memplan {

// What one of a plan's changes does, against the same plan without it.
struct Effect {
  std::vector<std::string> keys;
  Bytes saved = 0;  // of the tensors at their peak
  double speed_ratio = 1;
  std::vector<std::string> unmeasured;  // traits of either side that no published run has
};

struct Plan {
  Sources sources;  // ready to be written
  std::vector<Change> changes;
  std::vector<std::string> lossy_keys;  // the changes to what is learned
  std::vector<std::string> packages;    // that it needs, and the job as given does not
  std::vector<Effect> effects;          // of the best plan alone
  Report report;
};

struct Planning {
  Scenario given;
  std::vector<Plan> plans;              // best first; each one fits
  std::optional<Report> nearest;        // if there is none: the leanest settings, with the shortest samples
  std::optional<Count> fewest_devices;  // that would do, if no plan keeps what is learned
  std::vector<Prospect> prospects;
  std::vector<CutoffTrade> cutoffs;
};

// The global batch stays in every plan.
Planning plan(const Sources& sources, const Constraints& constraints);

// Only the best plan, without its effects, and only if it trains as `base` does. Its changes are those from `given`.
std::optional<Plan> best_plan(const Sources& given, const Sources& base, const Constraints& constraints);

// Likewise, with the longest cutoff that any settings allow.
std::optional<Plan> longest_plan(const Sources& given, const Constraints& constraints);

// The job's scenario, once it is known that the job and the constraints can be planned.
Scenario resolve_for_planning(const Sources& sources, const Constraints& constraints);

}  // namespace memplan
