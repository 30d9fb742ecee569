#pragma once

#include <limits>

#include "support/units.hpp"

namespace memplan {

// What PYTORCH_CUDA_ALLOC_CONF or PYTORCH_NPU_ALLOC_CONF and the platform make of the caching allocator.
struct AllocatorSettings {
  bool expandable_segments = false;
  Bytes max_split_size = std::numeric_limits<Bytes>::max();
  Bytes max_non_split_rounding = 20 * kMiB;
  Bytes large_page_size = 20 * kMiB;  // of expandable segments
  Bytes padding = 0;                  // added to each request
  Count divisions = 0;                // Each request is rounded up to one of so many steps between two powers of two.
  Bytes large_block_alignment = 0;    // in expandable segments

  static constexpr AllocatorSettings for_ascend() { return {.padding = 32, .large_block_alignment = 16 * kKiB}; }
};

}  // namespace memplan
