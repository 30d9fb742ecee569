// Expected values follow from the rules in PyTorch's CUDACachingAllocator.cpp and torch_npu's NPUCachingAllocator.cpp.

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "simulator/allocator/caching_allocator.hpp"
#include "simulator/allocator/device_need.hpp"
#include "simulator/allocator/device_replay.hpp"
#include "tests/unit/catch.hpp"

namespace memplan {
namespace {

using BlockId = CachingAllocator::BlockId;

BlockId take(CachingAllocator& allocator, Bytes bytes, int stream = 0) {
  const BlockId id = allocator.allocate(bytes, stream).value_or(-1);
  REQUIRE(id >= 0);
  return id;
}

Bytes reserved_for(Bytes bytes, const AllocatorSettings& settings = {}) {
  CachingAllocator allocator(settings, kGiB);
  take(allocator, bytes);
  return allocator.reserved();
}

// Blocks and segments lie in order without overlap, and add up to the allocator's own figures.
bool is_consistent(const CachingAllocator& allocator) {
  Bytes allocated = 0;
  Bytes reserved = 0;
  Address end = 0;
  for (const SegmentSnapshot& segment : allocator.snapshot()) {
    if (segment.address < end) return false;
    end = segment.address;
    for (const BlockSnapshot& block : segment.blocks) {
      if (block.address < end) return false;
      end = block.address + block.size;
      allocated += block.size;
    }
    if (end > segment.address + segment.size) return false;
    end = segment.address + segment.size;
    reserved += segment.size;
  }
  return reserved == allocator.reserved() && allocator.allocated() <= allocated && allocated <= reserved;
}

}  // namespace

TEST_CASE("a free list with crowded bins finds what a sorted set does") {
  std::mt19937 random(1);
  FreeList list;
  std::set<FreeList::Entry> sorted;
  for (std::int32_t id = 0; id < 6000; ++id) {
    const FreeList::Entry entry{512 * static_cast<Bytes>(1 + random() % 12), static_cast<Address>(random()), id};
    const auto best = sorted.lower_bound(entry);
    const FreeList::Entry* found = list.first_from(entry.size, entry.address);
    REQUIRE((found == nullptr ? -1 : found->id) == (best == sorted.end() ? -1 : best->id));
    // The list first fills and then drains, so that bins overflow and are refilled.
    if (best != sorted.end() && random() % 4 < (id < 3000 ? 1U : 4U)) {
      list.erase(*best);
      sorted.erase(best);
    } else if (sorted.insert(entry).second) {
      list.insert(entry);
    }
  }
  CHECK(std::ranges::equal(list.all(), sorted, {}, &FreeList::Entry::id, &FreeList::Entry::id));
}

TEST_CASE("a request's size decides its segment's") {
  CHECK(reserved_for(1) == 2 * kMiB);
  CHECK(reserved_for(kMiB) == 2 * kMiB);
  CHECK(reserved_for(kMiB + 1) == 20 * kMiB);
  CHECK(reserved_for(10 * kMiB) == 10 * kMiB);
  CHECK(reserved_for(10 * kMiB + 1) == 12 * kMiB);
  CHECK(reserved_for(21 * kMiB, {.expandable_segments = true}) == 40 * kMiB);
}

TEST_CASE("Ascend pads each request by 32 bytes") {
  CachingAllocator allocator(AllocatorSettings::for_ascend(), kGiB);
  take(allocator, 512);
  CHECK(allocator.allocated() == 1024);
  CHECK(reserved_for(kMiB, AllocatorSettings::for_ascend()) == 20 * kMiB);
}

TEST_CASE("a large block keeps a remainder of up to 1 MiB") {
  CachingAllocator allocator({}, kGiB);
  take(allocator, 11 * kMiB);
  CHECK(allocator.allocated() == 12 * kMiB);
}

TEST_CASE("the smallest block that fits is taken") {
  CachingAllocator allocator({}, kGiB);
  const BlockId large = take(allocator, 100 * kMiB);
  const BlockId small = take(allocator, 40 * kMiB);
  const Address address = allocator.address_of(small);
  allocator.free(large);
  allocator.free(small);
  CHECK(allocator.address_of(take(allocator, 30 * kMiB)) == address);
}

TEST_CASE("a full card releases its cache and retries") {
  CachingAllocator allocator({}, 100 * kMiB);
  allocator.free(take(allocator, 60 * kMiB));
  take(allocator, 80 * kMiB);
  CHECK(allocator.reserved() == 80 * kMiB);
}

TEST_CASE("a small block pins a large segment, unless segments expand or large ones are not split") {
  const auto survives = [](const AllocatorSettings& settings) {
    CachingAllocator allocator(settings, 120 * kMiB);
    allocator.free(take(allocator, 60 * kMiB));
    take(allocator, 2 * kMiB);
    return allocator.allocate(80 * kMiB).has_value();
  };
  CHECK_FALSE(survives({}));
  CHECK(survives({.expandable_segments = true}));
  CHECK(survives({.max_split_size = 50 * kMiB}));
}

TEST_CASE("streams do not share their caches") {
  CachingAllocator allocator({}, kGiB);
  allocator.free(take(allocator, 50 * kMiB, 0));
  take(allocator, 50 * kMiB, 1);
  CHECK(allocator.reserved() == 100 * kMiB);
}

TEST_CASE("a block that another stream has used waits for that stream") {
  CachingAllocator allocator({}, kGiB);
  allocator.free_after_stream(take(allocator, 50 * kMiB));
  take(allocator, 50 * kMiB);
  CHECK(allocator.reserved() == 100 * kMiB);
  allocator.complete_frees(allocator.frees_deferred());
  take(allocator, 50 * kMiB);
  CHECK(allocator.reserved() == 100 * kMiB);
}

TEST_CASE("random use never overlaps, overfills or leaks") {
  const unsigned seed = GENERATE(range(0U, 24U));
  INFO("seed " << seed);
  std::mt19937 random(seed);
  AllocatorSettings settings = seed % 2 == 0 ? AllocatorSettings() : AllocatorSettings::for_ascend();
  settings.expandable_segments = seed % 3 == 0;
  if (seed % 3 == 1) settings.max_split_size = 64 * kMiB;
  CachingAllocator allocator(settings, kGiB);

  std::vector<BlockId> live;
  int failures = 0;
  for (int turn = 0; turn < 2000; ++turn) {
    const auto choice = random() % 100;
    if (choice < 55 || live.empty()) {
      const auto bytes = static_cast<Bytes>(std::exp2(std::uniform_real_distribution(0.0, 28.5)(random)));
      const Bytes before = allocator.allocated();
      const auto block = allocator.allocate(bytes, static_cast<int>(random() % 2));
      if (block) live.push_back(*block);
      failures += block ? 0 : 1;
      REQUIRE(allocator.allocated() >= before + (block ? bytes : 0));
    } else if (choice < 98) {
      std::swap(live[random() % live.size()], live.back());
      choice < 90 ? allocator.free(live.back()) : allocator.free_after_stream(live.back());
      live.pop_back();
    } else {
      allocator.empty_cache();
    }
    REQUIRE(is_consistent(allocator));
    REQUIRE(allocator.reserved() <= kGiB);
  }
  CHECK(failures > 0);  // or the card was never full

  for (const BlockId id : live) allocator.free(id);
  allocator.empty_cache();
  CHECK(allocator.allocated() == 0);
  CHECK(allocator.reserved() == 0);
}

namespace {

// Its storages are all made after the set-up.
struct Passes {
  Recording recording{.events = {{.id = static_cast<StorageId>(Phase::forward), .kind = Event::Kind::phase}}};

  Event make(Bytes bytes, Role role, Stream stream = Stream::compute) {
    recording.events.push_back(
        {.bytes = bytes, .id = static_cast<StorageId>(recording.roles.size()), .stream = stream});
    recording.roles.push_back(role);
    return recording.events.back();
  }

  void free(Event made) {
    made.kind = Event::Kind::free;
    recording.events.push_back(made);
  }
};

// The same seed gives the same lifetimes. Each block is larger by a share of its own, of up to `growth`.
Recording random_passes(unsigned seed, double growth) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<double> share;
  Passes passes;
  std::vector<Event> live;
  for (int i = 0; i < 300; ++i) {
    if (live.empty() || random() % 2 == 0) {
      const double size = std::pow(2, 16 + 14 * share(random));
      const auto bytes = static_cast<Bytes>(size * (1 + growth * share(random)));
      const auto role = static_cast<Role>(random() % kRoleCount);
      live.push_back(passes.make(bytes, role, static_cast<Stream>(random() % 3)));
    } else {
      std::swap(live[random() % live.size()], live.back());
      passes.free(live.back());
      live.pop_back();
    }
  }
  return passes.recording;
}

}  // namespace

TEST_CASE("the need covers a segment that one small block pins") {
  Passes passes;
  passes.free(passes.make(kGiB, Role::logits));
  passes.make(2 * kMiB, Role::activations);
  passes.make(kGiB, Role::logits);
  CHECK(replay_on_device(passes.recording, {}, 2 * kGiB - 1).failure);
  CHECK(device_need(passes.recording, {}) >= 2 * kGiB);
  CHECK(device_need(passes.recording, {.expandable_segments = true}) < kGiB + 20 * kMiB);
}

TEST_CASE("the need never falls as blocks grow") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const AllocatorSettings settings{.expandable_segments = seed % 4 == 0};
    Bytes before = 0;
    for (const double growth : {0.0, 0.001, 0.01, 0.1, 1.0, 20.0}) {
      const Bytes need = device_need(random_passes(seed, growth), settings);
      REQUIRE(need >= before);
      before = need;
    }
  }
}

}  // namespace memplan
