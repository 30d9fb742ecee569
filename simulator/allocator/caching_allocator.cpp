#include "simulator/allocator/caching_allocator.hpp"

#include <algorithm>
#include <utility>

namespace memplan {
namespace {

// These have the names that they have in PyTorch (c10/core/AllocatorConfig.h, c10/cuda/CUDACachingAllocator.cpp).
constexpr Bytes kSmallBuffer = 2 * kMiB;
constexpr Bytes kLargeBuffer = 20 * kMiB;  // holds several large requests that are each under kMinLargeAlloc
constexpr Bytes kMinLargeAlloc = 10 * kMiB;
constexpr Bytes kRoundLarge = 2 * kMiB;

Bytes segment_size(Bytes size) {
  if (size <= CachingAllocator::kSmallSize) return kSmallBuffer;
  return size < kMinLargeAlloc ? kLargeBuffer : round_up(size, kRoundLarge);
}

}  // namespace

CachingAllocator::CachingAllocator(const AllocatorSettings& settings, Bytes capacity, SegmentPlacer placer)
    : settings_(settings), capacity_(capacity), placer_(std::move(placer)) {}

// ---- Requests ----

std::optional<CachingAllocator::BlockId> CachingAllocator::allocate(Bytes request, int stream) {
  const Bytes size = block_size(request, settings_);
  const std::uint16_t pool = pool_for(size <= kSmallSize, stream);

  BlockId id = take_cached(pool, size);
  if (id == kNone) id = take_from_driver(pool, size);
  if (id == kNone && release_oversize(pool, size)) id = take_from_driver(pool, size);
  if (id == kNone) {
    empty_cache();
    id = take_from_driver(pool, size);
  }
  if (id == kNone) return std::nullopt;

  blocks_[id].state = State::in_use;
  id = align(id, size);
  const Bytes rest = blocks_[id].size - size;
  const bool splits = is_small(pool) || settings_.expandable_segments
                          ? rest >= kMinBlockSize
                          : size < settings_.max_split_size && rest > kSmallSize;
  if (splits) give_back(split(id, size), State::free);
  allocated_ += blocks_[id].size;
  return id;
}

void CachingAllocator::free(BlockId id) {
  allocated_ -= blocks_[id].size;
  give_back(id, State::free);
}

void CachingAllocator::free_after_stream(BlockId id) {
  allocated_ -= blocks_[id].size;
  waiting_.push_back(id);
}

void CachingAllocator::complete_frees(std::size_t deferred_so_far) {
  for (; frees_completed_ < deferred_so_far; ++frees_completed_) {
    give_back(waiting_.front(), State::free);
    waiting_.pop_front();
  }
}

[[gnu::noinline]] void CachingAllocator::empty_cache() {
  complete_frees(frees_deferred());
  for (const Pool& pool : pools_) {
    for (const FreeList::Entry& cached : pool.free.all()) {
      if (settings_.expandable_segments) {
        unmap_pages(cached.id);
      } else if (blocks_[cached.id].previous == kNone && blocks_[cached.id].next == kNone) {
        release_segment(cached.id);
      }
    }
  }
}

Bytes CachingAllocator::segment_size_for(Bytes request) const { return segment_size(block_size(request, settings_)); }

std::uint16_t CachingAllocator::pool_for(bool small, int stream) {
  const auto pool = static_cast<std::uint16_t>(2 * stream + (small ? 0 : 1));
  if (pool >= pools_.size()) pools_.resize(pool + 1);
  return pool;
}

CachingAllocator::BlockId CachingAllocator::take_cached(std::uint16_t pool, Bytes size) {
  FreeList& cached = pools_[pool].free;
  const FreeList::Entry* best = cached.first_from(size);
  if (best == nullptr) return kNone;
  if (settings_.expandable_segments) {  // a block that can grow counts as that much larger, and is kept for last
    const auto reach = [&](const FreeList::Entry& block) {
      const BlockId next = blocks_[block.id].next;
      return block.size + (is(next, State::unmapped) ? blocks_[next].size : 0);
    };
    while (reach(*best) > best->size) {
      const FreeList::Entry* next = cached.after(*best);
      if (next == nullptr || reach(*next) >= reach(*best)) break;
      best = next;
    }
  }
  const Bytes too_large =
      size < settings_.max_split_size ? settings_.max_split_size : size + settings_.max_non_split_rounding;
  if (best->size >= too_large) return kNone;
  const FreeList::Entry taken = *best;
  cached.erase(taken);
  return taken.id;
}

[[gnu::noinline]] CachingAllocator::BlockId CachingAllocator::take_from_driver(std::uint16_t pool, Bytes size) {
  if (settings_.expandable_segments) return grow_expandable(pool, size);
  const Bytes segment = segment_size(size);
  if (reserved_ + segment > capacity_) return kNone;
  reserved_ += segment;
  ++driver_calls_;
  return create({.address = place(segment), .size = segment, .pool = pool});
}

CachingAllocator::BlockId CachingAllocator::align(BlockId id, Bytes size) {
  if (settings_.large_block_alignment == 0 || !settings_.expandable_segments || size < kRoundLarge) return id;
  const Bytes skipped = round_up(blocks_[id].address, settings_.large_block_alignment) - blocks_[id].address;
  if (skipped == 0 || skipped + size > blocks_[id].size) return id;
  const BlockId aligned = split(id, skipped);
  give_back(id, State::free);
  return aligned;
}

// Under max_split_size: releases one unsplittable block that is large enough, or else the largest until they add up.
[[gnu::noinline]] bool CachingAllocator::release_oversize(std::uint16_t pool, Bytes size) {
  if (settings_.expandable_segments) return false;
  const Bytes wanted = std::max(size, settings_.max_split_size);
  const auto release = [&](BlockId id) {
    const Block block = blocks_[id];
    if (block.previous != kNone || block.next != kNone) return Bytes{0};
    release_segment(id);
    return block.size;
  };
  if (const FreeList::Entry* enough = pools_[pool].free.first_from(wanted)) return release(enough->id) > 0;
  const std::vector<FreeList::Entry> cached = pools_[pool].free.all();
  Bytes released = 0;
  for (std::size_t i = cached.size(); i > 0 && released < wanted && cached[i - 1].size >= settings_.max_split_size;) {
    released += release(cached[--i].id);
  }
  return released >= wanted;
}

void CachingAllocator::release_segment(BlockId id) {
  unlist(id);
  reserved_ -= blocks_[id].size;
  ++driver_calls_;
  blocks_[id].state = State::retired;
  retired_.push_back(id);
}

// ---- Expandable segments ----

Bytes CachingAllocator::page_size(std::size_t pool) const {
  return is_small(pool) ? kSmallBuffer : settings_.large_page_size;
}

CachingAllocator::BlockId CachingAllocator::grow_expandable(std::uint16_t pool, Bytes size) {
  if (size > capacity_) return kNone;
  BlockId id = find_address_space(pool, size);
  if (is(id, State::unmapped)) id = map_pages(id, size);
  while (id != kNone && blocks_[id].size < size) id = map_pages(blocks_[id].next, size - blocks_[id].size);
  if (id != kNone) unlist(id);
  return id;
}

// The lowest run of free and unmapped blocks that is long enough.
CachingAllocator::BlockId CachingAllocator::find_address_space(std::uint16_t pool, Bytes size) {
  for (const BlockId hole : pools_[pool].unmapped) {
    const BlockId first = is(blocks_[hole].previous, State::free) ? blocks_[hole].previous : hole;
    Bytes room = 0;
    for (BlockId id = first; room < size && id != kNone && !is(id, State::in_use); id = blocks_[id].next) {
      room += blocks_[id].size;
    }
    if (room >= size) return first;
  }
  const Bytes range = round_up(capacity_ + capacity_ / 8, page_size(pool));
  return give_back(create({.address = place(range), .size = range, .pool = pool}), State::unmapped);
}

// Backs the front of an unmapped block with memory. Returns the free block that now includes it.
CachingAllocator::BlockId CachingAllocator::map_pages(BlockId id, Bytes size) {
  const Bytes mapped = std::min(blocks_[id].size, round_up(size, page_size(blocks_[id].pool)));
  if (reserved_ + mapped > capacity_) return kNone;
  reserved_ += mapped;
  ++driver_calls_;
  unlist(id);
  if (mapped < blocks_[id].size) list(split(id, mapped));
  return give_back(id, State::free);
}

void CachingAllocator::unmap_pages(BlockId id) {
  BlockId last = id;  // unmapped blocks start on a page boundary, and a segment ends on one
  while (blocks_[last].next != kNone && !is(last, State::unmapped)) last = blocks_[last].next;
  const Address boundary = blocks_[last].address + (is(last, State::unmapped) ? 0 : blocks_[last].size);
  const Bytes page = page_size(blocks_[id].pool);
  const Bytes front = (boundary - blocks_[id].address) % page;
  const Bytes unmapped = round_down(blocks_[id].size - front, page);
  if (unmapped <= 0) return;

  reserved_ -= unmapped;
  ++driver_calls_;
  unlist(id);
  if (front > 0) {
    const BlockId pages = split(id, front);
    list(id);
    id = pages;
  }
  if (unmapped < blocks_[id].size) list(split(id, unmapped));
  give_back(id, State::unmapped);
}

// ---- Blocks ----

inline CachingAllocator::BlockId CachingAllocator::create(const Block& block) {
  if (retired_.empty()) {
    blocks_.push_back(block);
    return static_cast<BlockId>(blocks_.size() - 1);
  }
  const BlockId id = retired_.back();
  retired_.pop_back();
  blocks_[id] = block;
  return id;
}

// Cuts an unlisted block after `front` bytes, and returns the rest.
CachingAllocator::BlockId CachingAllocator::split(BlockId id, Bytes front) {
  const BlockId rest_id = create({});
  Block& block = blocks_[id];
  blocks_[rest_id] = {block.address + front, block.size - front, id, block.next, block.pool, block.state};
  if (block.next != kNone) blocks_[block.next].previous = rest_id;
  block.next = rest_id;
  block.size = front;
  return rest_id;
}

void CachingAllocator::absorb_next(BlockId id) {
  Block& block = blocks_[id];
  Block& next = blocks_[block.next];
  retired_.push_back(block.next);
  next.state = State::retired;
  block.size += next.size;
  block.next = next.next;
  if (block.next != kNone) blocks_[block.next].previous = id;
}

// Lists an unlisted block, merged with its neighbours in the same state.
CachingAllocator::BlockId CachingAllocator::give_back(BlockId id, State state) {
  blocks_[id].state = state;
  if (is(blocks_[id].next, state)) {
    unlist(blocks_[id].next);
    absorb_next(id);
  }
  if (is(blocks_[id].previous, state)) {
    id = blocks_[id].previous;
    unlist(id);
    absorb_next(id);
  }
  list(id);
  return id;
}

void CachingAllocator::list(BlockId id) {
  const Block& block = blocks_[id];
  Pool& pool = pools_[block.pool];
  if (block.state == State::free) {
    pool.free.insert({block.size, block.address, id});
  } else {
    const auto is_lower = [&](BlockId other) { return blocks_[other].address < block.address; };
    pool.unmapped.insert(std::partition_point(pool.unmapped.begin(), pool.unmapped.end(), is_lower), id);
  }
}

void CachingAllocator::unlist(BlockId id) {
  const Block& block = blocks_[id];
  Pool& pool = pools_[block.pool];
  if (block.state == State::free) {
    pool.free.erase({block.size, block.address, id});
  } else {
    std::erase(pool.unmapped, id);
  }
}

Address CachingAllocator::place(Bytes size) {
  return placer_ ? placer_(size) : std::exchange(next_address_, next_address_ + size);
}

// ---- Snapshots ----

std::vector<SegmentSnapshot> CachingAllocator::snapshot() const {
  std::vector<SegmentSnapshot> segments;
  for (std::size_t first = 0; first < blocks_.size(); ++first) {
    const Block& head = blocks_[first];
    const bool is_mapped = head.state == State::free || head.state == State::in_use;
    if (!is_mapped || (head.previous != kNone && !is(head.previous, State::unmapped))) continue;
    SegmentSnapshot segment{head.address, 0, head.pool / 2, is_small(head.pool), {}};
    for (auto id = static_cast<BlockId>(first); id != kNone && !is(id, State::unmapped); id = blocks_[id].next) {
      segment.size += blocks_[id].size;
      if (is(id, State::in_use)) segment.blocks.push_back({blocks_[id].address, blocks_[id].size});
    }
    segments.push_back(std::move(segment));
  }
  std::sort(segments.begin(), segments.end(), [](const auto& a, const auto& b) { return a.address < b.address; });
  return segments;
}

std::vector<CachingAllocator::BlockId> CachingAllocator::restore(const SegmentSnapshot& segment) {
  const std::uint16_t pool = pool_for(segment.small, segment.stream);
  const Bytes range = settings_.expandable_segments ? round_up(capacity_ + capacity_ / 8, page_size(pool)) : 0;
  const BlockId head =
      create({.address = segment.address, .size = std::max(range, segment.size), .pool = pool, .state = State::in_use});
  if (range > segment.size) give_back(split(head, segment.size), State::unmapped);
  reserved_ += segment.size;

  std::vector<BlockId> ids(segment.blocks.size());
  for (std::size_t i = ids.size(); i-- > 0;) {
    const auto [address, size] = segment.blocks[i];
    const Bytes offset = address - segment.address;
    if (offset + size < blocks_[head].size) give_back(split(head, offset + size), State::free);
    ids[i] = offset > 0 ? split(head, offset) : head;
    allocated_ += size;
  }
  if (ids.empty() || ids.front() != head) give_back(head, State::free);
  return ids;
}

}  // namespace memplan
