#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model_specs/job/sources.hpp"
#include "planner/plan.hpp"

namespace memplan {

struct Offer {
  Device device;
  std::optional<double> price;  // of one device for an hour
};

struct Market {
  std::vector<Offer> offers;
  bool finds_fewest = true;  // else it takes as many devices as the job has
  std::optional<double> total_tokens;
};

struct Option {
  Offer offer;
  std::optional<Count> devices;
  std::optional<Plan> plan;
  std::string obstacle;  // if there is no plan
  std::optional<double> hours;
  std::optional<double> cost;
};

struct Comparison {
  Scenario given;  // on the first device that runs it
  bool finds_fewest = true;
  std::vector<Option> options;
};

using Progress = std::function<void(std::size_t done, std::size_t all)>;

// The best plan on each device that trains as the job does, in the order of the offers. It uses every core.
Comparison compare(const Sources& sources, const Constraints& constraints, const Market& market,
                   const Progress& progress);

}  // namespace memplan
