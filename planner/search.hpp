#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "planner/choices.hpp"
#include "simulator/analysis/estimate.hpp"

namespace memplan {

struct Found {
  Candidate candidate;
  double cost = 0;
  double step_seconds = 0;
  Bytes host = 0;  // of a node
};

// Finds the cheapest candidate that fits, and simulates few of the others.
//
// Expandable segments guard against fragmentation, so a changed plan turns them on. That takes a variable, which is
// lost if train.yaml is launched on its own, so it counts as an edit where the plan depends on it.
class Search {
 public:
  using Filter = std::function<bool(const Candidate&)>;

  Search(const Choices& choices, bool may_need_expansion);

  // Goes on from what earlier calls have learned.
  std::optional<Found> best(const Filter& admits);

 private:
  enum class State { bounded, estimated, fits, fails };

  struct Estimated {
    Estimate estimate;
    Cluster cluster;  // Its overhead depends on the candidate's back end.
  };

  struct Entry {
    Candidate candidate;
    State state = State::bounded;
    double step_seconds = 1e-9;  // at least, until it is estimated
    StepParts parts;             // likewise
    Bytes resident = 0;
    Bytes activations = 0;
    bool needs_expansion = false;
    Bytes host = 0;  // once it fits
    double cost = 0;
    std::unique_ptr<Estimated> estimated;  // It may be made ahead of its turn, and counts only from then.
  };

  // What one candidate needs at least.
  struct Needs {
    Bytes resident = 0;
    Bytes whatever_the_batch = 0;
    Bytes training = 0;
    Bytes eval = 0;
    bool overfills_host = false;
  };

  Entry* likely_after(const Entry& entry, const Filter& admits);
  void make_estimate(Entry& entry) const;
  void examine(Entry& entry, const Filter& admits);
  void bound_by_parts(const Candidate& known, const Estimate& found, const Cluster& cluster);
  void confirm(Entry& entry);
  void rule_out_alike(const Candidate& known);
  void rule_out_heavier(const Candidate& known, const Needs& needs, const Cluster& cluster);
  void price(Entry& entry) const;

  const Choices& choices_;
  bool may_need_expansion_;
  std::vector<Entry> entries_;
  Bytes gradients_ = 0;  // at most
};

}  // namespace memplan
