#pragma once

#include <optional>

#include "planner/choices.hpp"
#include "planner/search.hpp"

namespace memplan {

// Settings that a full simulation has found to fit. It is a plan without the cost of its report.
struct Outline {
  Sources sources;
  Scenario scenario;
  double tokens_per_second = 0;
  Bytes host = 0;  // of a node
};

// The search for the best settings that train as `base` does. It can go on to their alternatives.
struct Attempt {
  Attempt(
      const Sources& base, const Constraints& constraints, bool may_need_expansion = true,
      const Search::Filter& admits = [](const Candidate&) { return true; });
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;

  std::optional<Outline> outline() const;

  Sources base;
  Choices choices;
  Search search;
  std::optional<Found> found;
};

// Offload to the host, with which a step can take several times as long.
bool offloads(const Job& job);

// Whether `other` gains enough over `outline`, which offloads, to be worth a change in what is learned.
bool is_a_crawl_beside(const Outline& outline, const Outline& other);

}  // namespace memplan
