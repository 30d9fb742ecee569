#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"
#include "support/units.hpp"

// Between a job and the settings that a plan can ask its trainer for.
namespace memplan {

Sharding sharding_of(const Job& job);
Recompute recompute_of(const Job& job);

// Whether the model's passes make at least the tensors under `a` that they make under `b`. DeepSpeed runs one model in
// one dtype under every stage, and the other back ends each do it their own way.
bool adds_as_much_to_passes(const Sharding& a, const Sharding& b);

// Whether at least as many of the weights stay on each device between steps.
bool keeps_as_many_weights(const Sharding& a, const Sharding& b);

// Some settings do not go together.
bool runs(const Sources& sources);

// The same job on each of another number of devices.
Sources on_devices(const Sources& sources, Count ranks);
// Unless the launcher turns them on, or the user has set the allocator up.
void expand_segments(Sources& sources);

}  // namespace memplan
