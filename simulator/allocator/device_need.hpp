#pragma once

#include <vector>

#include "model_specs/hardware/allocator_settings.hpp"
#include "simulator/tensors/recording.hpp"

namespace memplan {

// The most that a recording's live blocks, and the free memory that they strand, can be expected to take together.
//
// A replay cannot tell that. Whether a small block lands in a large segment, and so keeps it from being released, turns
// on a few MiB of a size or of the card. So a length may fail between two that pass, and a card between two smaller
// ones. This figure does not depend on the card, and never falls as a tensor grows.
Bytes device_need(const Recording& recording, const AllocatorSettings& settings);

// Two figures for each phase that the run enters: that need at its most, and at the phase's last allocation.
std::vector<Bytes> needs_by_pass(const Recording& recording, const AllocatorSettings& settings);

}  // namespace memplan
