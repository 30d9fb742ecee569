#pragma once

#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::swift::megatron {

// The switches and the layout that the settings name. After a change of devices or layout the global batch still
// divides: the micro-batch shrinks for that, and only then does the global batch grow.
void set_parallelism(Sources& sources, const Settings& settings);

void set_recomputation(Sources& sources, bool recomputes);
void set_batches(Sources& sources, const Settings::Batch& batch);

}  // namespace memplan::swift::megatron
