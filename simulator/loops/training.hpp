#pragma once

#include <functional>

#include "simulator/data/workload.hpp"
#include "simulator/tensors/recording.hpp"

namespace memplan {

class Observer;

struct RecordingOptions {
  bool keeps_origins = false;
  bool keeps_events = true;  // Turn it off to save memory where nothing will read the events.
  // Leaves out the micro-steps and optimizer steps that make the same tensors as another does.
  bool skips_repeats = true;
  // Asked after each pass; on a no, the recording ends there.
  std::function<bool(const Recording&)> should_continue;
  Observer* observer = nullptr;
};

// How many micro-steps of an optimizer step differ in their tensors. The first starts without gradients, and the last
// reduces them. Under FSDP and ZeRO-1 a middle one can hold more than both, since it adds to whole gradients and
// keeps them.
Count distinct_micro_steps(const Job& job);

// Runs the Trainer: set-up, three optimizer steps with an evaluation after the second, and a save. Or runs a chat.
Recording record_training(const Scenario& scenario, const Workload& workload, const RecordingOptions& options = {});

// Of the whole model, however it is spread.
ParameterCounts count_parameters(const Scenario& scenario);
Count count_parameters(const ModelSpec& model);

}  // namespace memplan
