#pragma once

#include <deque>
#include <vector>

#include "simulator/loops/training.hpp"
#include "simulator/strategies/megatron/stage.hpp"

namespace memplan {

// Megatron's training loop on one rank: set-up, two steps of its pipeline schedule, an evaluation and a save.
// It mirrors megatron/core/pipeline_parallel/schedules.py, whose functions the methods name.
class Pipeline {
 public:
  Pipeline(const Scenario& scenario, const Workload& workload, const RecordingOptions& options);

  void train();

 private:
  struct InFlight {
    Tensor input;
    Tensor output;
    Tensor mask;
  };

  bool run_step(Count micro_batches);
  Count chunk_of(Count turn) const;
  InFlight forward(Count chunk, const BatchShape& shape) const;
  void backward(Count chunk);
  bool should_continue() const { return !options_.should_continue || options_.should_continue(runtime().recording); }

  const Scenario& scenario_;
  const ParallelLayout& layout_;
  const Workload& workload_;
  const RecordingOptions& options_;
  Count index_;
  MegatronStage stage_;
  std::vector<std::deque<InFlight>> in_flight_;  // by chunk
  Holding holding_{[this](References& references) {
    for (const std::deque<InFlight>& chunk : in_flight_) {
      for (const InFlight& batch : chunk) references.add(Holder::pipeline, batch.input, batch.mask);
    }
  }};
};

}  // namespace memplan
