#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "planner/outline.hpp"
#include "planner/plan.hpp"

namespace memplan {

// What one method of fine-tuning can do on the hardware.
struct Reach {
  TuningMethod method = TuningMethod::lora;
  Sources given;                // the starter config, before it is planned
  std::optional<Plan> longest;  // Empty if nothing fits.
  std::optional<Outline>
      starter;           // The fastest settings at the starter config's cutoff, or at the longest if that is less.
  std::string obstacle;  // if nothing fits
  std::optional<Count> fewest_devices;  // that would do, likewise

  Count max_tokens() const { return longest ? longest->report.scenario.job.cutoff : 0; }
};

struct Exploration {
  Scenario given;  // the starter config of a method that runs
  std::vector<Reach> methods;

  // LoRA or else QLoRA, where it keeps the starter's cutoff and needs no offload. Otherwise the one that comes nearest.
  const Reach* suggested() const;
};

// `starter_of` gives the trainer's starter config for a method.
Exploration explore(const std::function<Sources(TuningMethod)>& starter_of);

}  // namespace memplan
