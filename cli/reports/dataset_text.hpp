#pragma once

#include <string>

#include "simulator/analysis/report.hpp"

namespace memplan {

// When the run fails and for which sample, and what a safe cutoff costs. Empty without a dataset.
// Where the longest of the samples past the cutoff are in the user's files.
std::string longest_samples_as_text(const Dataset& dataset, Count cutoff);
std::string dataset_as_text(const Report& report);

}  // namespace memplan
