#pragma once

#include "simulator/analysis/report.hpp"

namespace memplan {

struct CheckOptions {
  bool finds_holders = true;  // a report that is not shown needs none
};

// The `max_tokens` of its report, at less cost.
Count max_tokens_of(const Scenario& scenario);

Report check(const Scenario& scenario, const CheckOptions& options = {});

}  // namespace memplan
