#pragma once

#include <compare>

#include "support/units.hpp"

namespace memplan {

// Ranks that each take a part of every sample's tokens, and meet in attention.
struct SequenceParallel {
  // How the ranks of a ring see each other's keys and values: a block at a time, a few heads at a time, or all at once.
  enum class Ring { passes_blocks, gathers_heads, gathers_all };

  Count head_ranks = 1;  // Ulysses: these trade their tokens for a share of the heads.
  Count ring_ranks = 1;
  Ring ring = Ring::passes_blocks;
  Count heads_at_once = 1;     // of keys and values, where those are gathered
  bool stacks_states = false;  // Ulysses then trades keys and values as one tensor.

  Count ranks() const { return head_ranks * ring_ranks; }
  auto operator<=>(const SequenceParallel&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

}  // namespace memplan
