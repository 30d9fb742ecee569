#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "model_specs/hardware/allocator_settings.hpp"
#include "simulator/allocator/free_list.hpp"

namespace memplan {

struct BlockSnapshot {
  Address address = 0;
  Bytes size = 0;
};

// A run of device memory that the allocator holds, with the blocks in use, lowest first.
struct SegmentSnapshot {
  Address address = 0;
  Bytes size = 0;
  int stream = 0;
  bool small = false;
  std::vector<BlockSnapshot> blocks;
};

// PyTorch's caching allocator; torch_npu's differs only in its settings.
//
// A request is rounded up and served from the smallest free block of its pool (small or large, and one of each for
// every stream), which is split if enough remains. Freed neighbours merge. With no block to take, the driver is asked
// for a new segment, or for more pages of an expandable one. If the card is full, the cache is released and the driver
// is asked again. A segment with a block in use cannot be released, which is what fragmentation costs.
class CachingAllocator {
 public:
  using BlockId = std::int32_t;
  using SegmentPlacer = std::function<Address(Bytes)>;

  static constexpr Bytes kUnlimited = Bytes{1} << 56;
  static constexpr Bytes kMinBlockSize = 512;
  static constexpr Bytes kSmallSize = kMiB;  // Blocks up to this size have a pool of their own.

  static Bytes block_size(Bytes request, const AllocatorSettings& settings) {
    const Bytes size = std::max<Bytes>(request + settings.padding, 1);
    if (settings.divisions < 2 || size <= kMinBlockSize * settings.divisions) return round_up(size, kMinBlockSize);
    // roundup_power2_next_division.
    return round_up(size, static_cast<Bytes>(std::bit_floor(static_cast<std::uint64_t>(size))) / settings.divisions);
  }

  // Without `placer`, each new segment lies above the last.
  CachingAllocator(const AllocatorSettings& settings, Bytes capacity, SegmentPlacer placer = {});

  std::optional<BlockId> allocate(Bytes request, int stream = 0);
  void free(BlockId id);

  // Frees a block that another stream has used: it cannot be reused until that stream has caught up.
  void free_after_stream(BlockId id);
  std::size_t frees_deferred() const { return frees_completed_ + waiting_.size(); }
  void complete_frees(std::size_t deferred_so_far);

  void empty_cache();

  // The figure that an out-of-memory message gives for a request.
  Bytes segment_size_for(Bytes request) const;

  Bytes allocated() const { return allocated_; }
  Bytes reserved() const { return reserved_; }
  Count driver_calls() const { return driver_calls_; }  // that took memory, or gave it back
  Address address_of(BlockId id) const { return blocks_[id].address; }

  std::vector<SegmentSnapshot> snapshot() const;
  std::vector<BlockId> restore(const SegmentSnapshot& segment);

 private:
  static constexpr BlockId kNone = -1;

  enum class State : std::uint8_t { free, in_use, unmapped, retired };

  struct Block {
    Address address = 0;
    Bytes size = 0;
    BlockId previous = kNone;
    BlockId next = kNone;
    std::uint16_t pool = 0;
    State state = State::free;
  };

  struct Pool {
    FreeList free;
    std::vector<BlockId> unmapped;  // lowest address first
  };

  static bool is_small(std::size_t pool) { return pool % 2 == 0; }
  std::uint16_t pool_for(bool small, int stream);
  Bytes page_size(std::size_t pool) const;
  bool is(BlockId id, State state) const { return id != kNone && blocks_[id].state == state; }

  BlockId take_cached(std::uint16_t pool, Bytes size);
  BlockId take_from_driver(std::uint16_t pool, Bytes size);
  BlockId align(BlockId id, Bytes size);
  bool release_oversize(std::uint16_t pool, Bytes size);
  void release_segment(BlockId id);

  BlockId grow_expandable(std::uint16_t pool, Bytes size);
  BlockId find_address_space(std::uint16_t pool, Bytes size);
  BlockId map_pages(BlockId id, Bytes size);
  void unmap_pages(BlockId id);

  BlockId create(const Block& block);
  BlockId split(BlockId id, Bytes front);
  void absorb_next(BlockId id);
  BlockId give_back(BlockId id, State state);
  void list(BlockId id);
  void unlist(BlockId id);
  Address place(Bytes size);

  AllocatorSettings settings_;
  Bytes capacity_;
  SegmentPlacer placer_;
  Address next_address_ = 0;
  std::vector<Block> blocks_;
  std::vector<BlockId> retired_;
  std::vector<Pool> pools_;
  std::deque<BlockId> waiting_;
  std::size_t frees_completed_ = 0;
  Bytes allocated_ = 0;
  Bytes reserved_ = 0;
  Count driver_calls_ = 0;
};

}  // namespace memplan
