#include "simulator/allocator/device_need.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include "model_specs/hardware/overheads.hpp"
#include "simulator/allocator/caching_allocator.hpp"

// A request fails once every cached segment has a block in use, and no hole between the blocks is large enough. So the
// waste depends on how large the segments are that the step makes, and on how many blocks there are to pin them. Every
// term is built of sums, maxima and minima of sizes, which is what keeps the whole from falling as a size grows.
namespace memplan {
namespace {

struct Shares {
  double between_pages = assumed("waste_between_pages");
  double of_largest = assumed("waste_of_largest_request");
  double by_state = assumed("waste_pinned_by_state");
  double most_by_state = assumed("waste_most_pinned_by_state");
  double by_passes = assumed("waste_pinned_by_passes");
  double most_by_passes = assumed("waste_most_pinned_by_passes");
  double by_splitting = assumed("waste_of_splitting");
  double of_idle_cache = assumed("waste_of_idle_cache");
};

bool outlives_pass(Role role) { return !follows_batch(role) && role != Role::gathered_weights; }

// What the allocator holds at one point of the run.
class Blocks {
 public:
  // `bytes` is negative for a block that is freed.
  void count(Bytes bytes, Stream stream) {
    live_ += bytes;
    auto& [now, most] = streams_[static_cast<std::size_t>(stream)];
    now += bytes;
    if (now <= most) return;
    cached_ += now - most;
    most = now;
  }

  // Only these can land in a segment that a pass has made: set-up comes earlier, and small blocks have their own pool.
  void count_large_after_setup(Bytes bytes, Role role) {
    if (role == Role::logits) {
      logits_ += bytes;
    } else if (role != Role::optimizer) {
      of_passes_ += bytes;
    }
    if (outlives_pass(role)) most_state_ = std::max(most_state_, state_ += bytes);
    if (follows_batch(role)) largest_of_batch_ = std::max(largest_of_batch_, bytes);
  }

  Bytes live() const { return live_; }

  // Free pages are unmapped, so only those that a gap shares with a block are lost.
  double waste_with_expansion(const Shares& shares) const {
    return shares.between_pages * static_cast<double>(of_passes_);
  }

  double waste_with_fixed_segments(Bytes request, const Shares& shares) const {
    const auto segment = static_cast<double>(largest_of_batch_);
    return shares.of_largest * std::max(segment, static_cast<double>(request)) +
           std::min(shares.by_state * static_cast<double>(most_state_), shares.most_by_state * segment) +
           std::min(shares.by_passes * static_cast<double>(of_passes_), shares.most_by_passes * segment) +
           shares.by_splitting * static_cast<double>(of_passes_ + logits_) +
           shares.of_idle_cache * static_cast<double>(cached_ - live_);
  }

 private:
  struct OfStream {
    Bytes now = 0;
    Bytes most = 0;
  };

  std::array<OfStream, std::numeric_limits<std::underlying_type_t<Stream>>::max() + 1> streams_;
  Bytes live_ = 0;
  Bytes cached_ = 0;  // Each stream has its own pool, so this is the sum of their peaks.
  Bytes logits_ = 0;
  Bytes of_passes_ = 0;
  Bytes state_ = 0;
  Bytes most_state_ = 0;
  Bytes largest_of_batch_ = 0;
};

}  // namespace

std::vector<Bytes> needs_by_pass(const Recording& recording, const AllocatorSettings& settings) {
  static const Shares kShares;
  Blocks blocks;
  bool is_set_up = false;
  StorageId first_after_setup = std::numeric_limits<StorageId>::max();
  std::vector<Bytes> needs;
  double most = 0;
  double last = 0;
  const auto end_pass = [&] {
    needs.insert(needs.end(), {std::llround(std::exchange(most, 0)), std::llround(std::exchange(last, 0))});
  };
  for (const Event& event : recording.events) {
    if (event.kind == Event::Kind::phase) {
      is_set_up |= static_cast<Phase>(event.id) != Phase::setup;
      end_pass();
    }
    const int sign = event.sign();
    if (sign == 0 || event.place != Place::device) continue;
    if (sign > 0 && is_set_up) first_after_setup = std::min(first_after_setup, event.id);
    const Bytes size = CachingAllocator::block_size(event.bytes, settings);
    blocks.count(sign * size, event.stream);
    if (size > CachingAllocator::kSmallSize && event.id >= first_after_setup) {
      blocks.count_large_after_setup(sign * size, recording.roles[event.id]);
    }
    if (sign < 0) continue;
    const double waste = settings.expandable_segments ? blocks.waste_with_expansion(kShares)
                                                      : blocks.waste_with_fixed_segments(is_set_up ? size : 0, kShares);
    last = static_cast<double>(blocks.live()) + waste;
    most = std::max(most, last);
  }
  end_pass();
  return needs;
}

Bytes device_need(const Recording& recording, const AllocatorSettings& settings) {
  return std::ranges::max(needs_by_pass(recording, settings));
}

}  // namespace memplan
