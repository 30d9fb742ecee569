#pragma once

#include "simulator/tensors/runtime.hpp"

// Work that leaves no new tensor behind.
namespace memplan {

// A kernel that reads two tensors of this size, and writes one of them.
inline void spend_in_place(Bytes bytes) {
  runtime().spend(&Work::launches, 1);
  runtime().spend(&Work::memory_bytes, 3 * bytes);
}

enum class Overlap { none, with_compute };

// An all-gather or a reduce-scatter of a tensor whose whole has this size.
inline void exchange(Bytes bytes, Overlap overlap = Overlap::none, Count collectives = 1) {
  runtime().spend(&Work::launches, collectives);
  runtime().spend(&Work::collectives, collectives);
  runtime().spend(overlap == Overlap::none ? &Work::link_bytes : &Work::hidden_link_bytes, bytes);
}

inline void all_reduce(Bytes bytes, Overlap overlap = Overlap::none) { exchange(2 * bytes, overlap); }

// The same within a group of ranks, which is taken to lie in one node if it fits there.
inline void exchange_among(Count ranks, Bytes bytes) {
  if (ranks == 1) return;
  runtime().spend(&Work::launches, 1);
  runtime().spend(ranks <= runtime().ranks_per_node ? &Work::node_link_bytes : &Work::link_bytes,
                  bytes / ranks * (ranks - 1));
}

// Between the device and `place`, either way.
inline void transfer(Bytes bytes, Place place) {
  if (place == Place::device) return;
  runtime().spend(&Work::launches, 1);
  runtime().spend(place == Place::host ? &Work::pageable_bytes : &Work::pinned_bytes, bytes);
  if (place == Place::nvme) runtime().spend(&Work::nvme_bytes, bytes);
}

}  // namespace memplan
