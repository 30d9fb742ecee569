#pragma once

#include <optional>
#include <vector>

#include "planner/constraints.hpp"
#include "planner/outline.hpp"

namespace memplan {

// What a further `--allow` would give.
struct Prospect {
  std::vector<Allowance> allowances;
  std::optional<Outline> outline;  // Empty if that does not fit either.
};

// The best settings under one cutoff.
struct CutoffTrade {
  Count cutoff = 0;
  Outline outline;
  // These are known with the dataset's lengths.
  std::optional<Count> samples_cut;
  std::optional<double> share_of_tokens_cut;
  std::optional<double> seconds_per_epoch;
};

// Where `best`, the best plan that trains the same, is missing or offloads: each allowance that applies to the job.
// Otherwise only packing, if it is clearly faster.
std::vector<Prospect> prospects_of(const Sources& job, const Constraints& constraints,
                                   const std::optional<Outline>& best);

// The cutoff of `best`, and then shorter ones. Empty where no shorter one would gain anything. Without the dataset's
// lengths, that is wherever the plan does not offload.
std::vector<CutoffTrade> cutoff_trades(const Sources& job, const Constraints& constraints, const Outline& best);

}  // namespace memplan
