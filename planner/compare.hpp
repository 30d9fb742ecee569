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
  std::vector<Count> counts;  // of devices to try; if there is none, those that suit each device
  std::optional<double> total_tokens;
  std::optional<double> deadline_hours;
};

// So many devices of one kind, with the best plan on them.
struct Option {
  Offer offer;
  std::optional<Count> devices;
  std::optional<Plan> plan;
  std::string obstacle;  // if there is no plan
  std::optional<double> tokens_per_second;
  std::optional<double> hours;
  std::optional<double> cost;
};

struct Comparison {
  Scenario given;  // on the first device that runs it
  Market market;
  Count global_batch = 0;       // samples in a step, the same for every option
  std::vector<Option> options;  // by cost, and those without a price by speed; last those without a plan
  std::optional<std::size_t> recommended;
};

using Progress = std::function<void(std::size_t done, std::size_t all)>;

// The best plan that trains as the job does, on each count of each device. It uses every core.
Comparison compare(const Sources& sources, const Constraints& constraints, const Market& market,
                   const Progress& progress);

}  // namespace memplan
