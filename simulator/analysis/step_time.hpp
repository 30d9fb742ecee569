#pragma once

#include "model_specs/hardware/cluster.hpp"
#include "model_specs/hardware/speed_constants.hpp"
#include "simulator/tensors/work.hpp"

namespace memplan {

// A step takes at least `computing` and `waiting` together, and at least `launching`.
struct StepParts {
  double launching = 0;  // the kernels of the model's passes, on the host
  double computing = 0;  // those kernels, on the device
  double waiting = 0;    // for copies, collectives, the CPU's optimizer and NVMe
};

StepParts step_parts(const StepWork& step, const Cluster& cluster, const SpeedConstants& constants);

double step_seconds(const StepWork& step, const Cluster& cluster, const SpeedConstants& constants);

}  // namespace memplan
