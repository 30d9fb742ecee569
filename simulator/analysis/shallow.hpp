#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "model_specs/job/scenario.hpp"
#include "simulator/data/workload.hpp"

namespace memplan {

// A job on its model's first few layers, and on a few more. What differs between the two can be carried on to all of
// the layers, at a small part of the cost of recording them.
struct ShallowPair {
  Scenario shallow;
  Scenario deeper;
  Count times = 0;  // that the difference recurs after `deeper`
};

// Empty where the whole model costs little more, or where its layers are not alike.
std::optional<ShallowPair> shallow_pair(const Scenario& scenario);

// A guess at what a workload needs. It may aim a search or spare one, and never admits a job.
struct RoughNeed {
  std::vector<Bytes> device;  // at the moments of `needs_by_pass`
  Bytes host = 0;

  Bytes most_on_device() const { return std::ranges::max(device); }
  // The most at the end of a pass. Unlike a peak within one, it does not jump from one depth to the next.
  Bytes least_on_device() const;
};

RoughNeed rough_need(const ShallowPair& pair, const Workload& workload);

}  // namespace memplan
