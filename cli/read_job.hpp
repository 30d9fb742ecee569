#pragma once

#include <string>

#include "model_specs/job/request.hpp"
#include "support/host.hpp"

namespace memplan {

// The trainer, settings and variables of a request as JSON, which `python -m memplan.lengths` hands to the trainer.
// Nothing is checked, and no model is looked for.
std::string job_as_read(const Request& request, const Host& host);

}  // namespace memplan
