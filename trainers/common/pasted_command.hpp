#pragma once

#include <string>
#include <vector>

#include "model_specs/job/request.hpp"
#include "support/host.hpp"

namespace memplan {

// Adds the command that launches a job to the request: all of it from its variables to its last flag, or any end of it.
// What the request already says wins. With no words, it reads only the request's own variables.
void add_pasted_command(const std::vector<std::string>& words, const Host& host, Request& request);

}  // namespace memplan
