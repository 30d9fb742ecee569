#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "model_specs/job/scenario.hpp"
#include "simulator/data/workload.hpp"
#include "simulator/tensors/recording.hpp"

namespace memplan {

// A recording of the whole model that can be given the sizes of other batches, for the cost of recording its first
// layers. Its events and roles are then those that `record_training` gives. It has no work and no origins.
class ResizableRecording {
 public:
  // The scenario must outlive it.
  ResizableRecording(const Scenario& scenario, Workload workload, std::shared_ptr<const Recording> recording);

  // Empty where the workload takes another path through the model, or where the first layers leave a size in doubt.
  std::optional<Recording> resized_to(const Workload& workload);

 private:
  struct Twins {
    Scenario first_layers;
    Recording pattern;  // of those, at the workload that the whole model was recorded at
    // For each storage, the first of the pattern that cannot be told from it.
    std::vector<StorageId> of_pattern;
    std::vector<StorageId> of_whole;
  };

  std::optional<Twins> find_twins() const;

  const Scenario* scenario_;
  Workload workload_;
  std::shared_ptr<const Recording> whole_;
  bool has_sought_twins_ = false;
  std::optional<Twins> twins_;
};

}  // namespace memplan
