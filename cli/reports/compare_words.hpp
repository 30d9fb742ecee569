#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/compare.hpp"

namespace memplan {

// What the table and the page of a comparison share.

struct Spread {
  double low = 0;
  double high = 0;
};

// Of hours or a cost. Nine published runs in ten fell within it.
Spread spread_of(double estimate);
std::string with_spread(const std::optional<double>& estimate);

std::string option_in_words(const Option& option);
// A headline, and then its reasons. Each is a sentence.
std::vector<std::string> recommendation(const Comparison& comparison);
std::vector<std::string> assumptions(const Comparison& comparison);

}  // namespace memplan
