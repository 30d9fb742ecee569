#pragma once

#include <optional>
#include <vector>

#include "model_specs/families/model.hpp"
#include "model_specs/job/job.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"
#include "planner/constraints.hpp"
#include "planner/pins.hpp"

namespace memplan {

// DeepSpeed's bucket and prefetch sizes, from the least memory to the fewest waits.
enum class Buckets { lean, own, generous };

// From the slowest kernel to the fastest.
constexpr int speed_rank(Attention attention) {
  switch (attention) {
    case Attention::eager: return 0;
    case Attention::sdpa: return 1;
    case Attention::flash: break;
  }
  return 2;
}

// One way to run a job. All of them train the same.
struct Candidate {
  Sharding sharding;
  Buckets buckets = Buckets::own;
  Recompute recompute = Recompute::on;
  Count batch = 1;
  Count eval_batch = 0;
  Attention attention = Attention::sdpa;
  bool uses_liger = false;
  bool reenters = true;  // the kind of checkpointing

  bool operator==(const Candidate&) const = default;
};

// The candidates for one job, and how they compare.
class Choices {
 public:
  Choices(Sources base, Constraints constraints);

  const Candidate& own() const { return own_; }
  bool pads_batches() const { return scenario_.data && !job().packs; }
  const Job& job() const { return scenario_.job; }
  const std::vector<Candidate>& all() const { return all_; }  // those that should be faster come first

  // The leanest settings for each sharding and choice of kernels. Those that tend to need the least come first.
  std::vector<Sources> floors() const;

  // With the edits that its hazards need. Empty if it does not run, crashes, changes a pinned setting, or is another
  // candidate over again.
  std::optional<Sources> sources_of(const Candidate& candidate) const;

  // With expandable segments, where those are for the plan to turn on.
  Sources expanded(Sources sources) const;

  // Whether `a` is known to trade at least as much time for memory as `b` does.
  bool recomputes_as_much(const Candidate& a, const Candidate& b) const;

  // Lower is better. Each concession counts as some time lost, so that near-ties go to the plainer plan.
  double cost(const Candidate& candidate, double step_seconds, bool needs_expansion) const;

 private:
  // The sources with a sharding and its buckets, which many candidates start from. Empty if that is no real choice.
  struct Engine {
    Sharding sharding;
    Buckets buckets = Buckets::own;
    std::optional<Sources> sources;
  };

  std::vector<Sharding> shardings() const;
  std::vector<Sharding> fsdp_shardings() const;
  std::vector<Attention> attentions() const;
  std::vector<Count> batches() const;
  bool may_add_liger() const;
  bool may_switch_reentry(const Sharding& sharding) const;
  Sources sharded(const Sharding& sharding) const;
  bool resize_buckets(Sources& sources, Buckets buckets) const;
  std::optional<Sources> engine_of(const Sharding& sharding, Buckets buckets) const;
  void add_candidates(const std::vector<Candidate>& families);

  Sources base_;
  Scenario scenario_;
  Constraints constraints_;
  Pins pins_;
  Candidate own_;
  std::vector<Candidate> all_;
  std::vector<Engine> engines_;
};

}  // namespace memplan
