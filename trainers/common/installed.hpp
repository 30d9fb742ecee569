#pragma once

#include <string>

#include "model_specs/versions/stack.hpp"
#include "support/host.hpp"

namespace memplan {

// The stack's libraries in the Python that calls memplan or, if that has none of them, in `python3`. Throws if neither
// has any.
Versions installed_versions(const Host& host);

// Those of the same two Pythons, whichever has the trainer first; none if neither has it.
Versions versions_beside(const std::string& trainer, const Host& host);

}  // namespace memplan
