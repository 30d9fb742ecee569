#pragma once

#include <optional>

#include "model_specs/job/scenario.hpp"
#include "simulator/analysis/resizing.hpp"

namespace memplan {

// What `check` has already found out about one length.
struct KnownLength {
  Count tokens = 0;
  Bytes need = 0;  // on the device
  Bytes host = 0;
  Bytes resident = 0;  // only a guess at what every length needs, since it includes the queued batches
  Count fullest_rank = 0;
  bool fits = true;
  bool is_worst_batch = true;
  std::optional<ResizableRecording> recording;  // of the workload that needs the most
};

// The next length at or below `tokens` that the search tries. They are at most 0.4% apart, or 8 tokens.
Count round_length(Count tokens);

// Where the device is expected to be full, by the model's first layers.
struct Aim {
  Count tokens = 0;
  double bytes_per_token = 0;  // there
};

// Empty for a model that has no ShallowPair.
std::optional<Aim> aim_at_max_tokens(const Scenario& scenario, Count limit);

// The longest samples, up to `limit`, whose worst batch fits; 0 if none does. Every shorter batch needs no more.
// A coarse search may stop up to 1.6% short.
Count find_max_tokens(const Scenario& scenario, Count limit, const KnownLength& known, const std::optional<Aim>& aim,
                      bool is_coarse = false);

}  // namespace memplan
