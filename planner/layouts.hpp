#pragma once

#include <vector>

#include "model_specs/job/sources.hpp"
#include "planner/constraints.hpp"

namespace memplan {

struct LaidOut {
  Sources sources;
  double step_seconds = 0;
  Bytes host = 0;  // of a node
};

// Whether the job's plans are Megatron's, or may be.
bool may_use_megatron(const Sources& sources, const Constraints& constraints);

// The job on Megatron with any of the layouts that divide, and with its global batch. Up to `wanted` that fit, each
// split another way, and the best first.
std::vector<LaidOut> best_layouts(const Sources& sources, const Constraints& constraints, std::size_t wanted);

// The job as it is if it runs, or else with data parallelism alone, which divides any number of devices.
Sources with_dividing_layout(const Sources& sources);

}  // namespace memplan
