#pragma once

#include <optional>

#include "model_specs/job/scenario.hpp"
#include "simulator/data/workload.hpp"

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
};

// The next length at or below `tokens` that the search tries. They are at most 0.4% apart, or 8 tokens.
Count round_length(Count tokens);

// What one workload takes of the whole model.
struct Measured {
  Workload workload;
  Bytes device = 0;
  Bytes host = 0;
  bool fits = true;
};

// Where the device is expected to be full, by the model's first layers.
struct Aim {
  Count tokens = 0;
  double bytes_per_token = 0;  // there
  std::optional<Measured> measured;
};

// Empty for a model that has no ShallowPair.
std::optional<Aim> aim_at_max_tokens(const Scenario& scenario, Count limit);

// Takes the search's first step, which need not wait for a KnownLength.
void measure_at(Aim& aim, const Scenario& scenario);

// The longest samples, up to `limit`, whose worst batch fits; 0 if none does. Every shorter batch needs no more.
// A coarse search may stop up to 1.6% short.
Count find_max_tokens(const Scenario& scenario, Count limit, const KnownLength& known, const std::optional<Aim>& aim,
                      bool is_coarse = false);

}  // namespace memplan
