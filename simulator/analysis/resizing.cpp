#include "simulator/analysis/resizing.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <unordered_map>
#include <utility>

#include "simulator/analysis/shallow.hpp"
#include "simulator/loops/training.hpp"

// Each tensor of a later layer has a twin in the first layers, whose size is the same function of the batch. Size alone
// does not find it: at 4,096 tokens, an activation may be as large as a weight. So twins must also follow requests of
// the same sizes, and all that still look alike must agree on the new size.
namespace memplan {
namespace {

constexpr StorageId kNoTwin = std::numeric_limits<StorageId>::max();

// Visits each storage that may change with the batch. Its signature is a Gear hash of the last eight such requests.
template <typename Visit>
void for_each_signature(const Recording& recording, Visit visit) {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  std::uint64_t signature = 0;
  for (const Event& event : recording.events) {
    if (event.kind == Event::Kind::phase) signature = 0;
    if (event.kind != Event::Kind::allocate || !follows_batch(recording.roles[event.id])) continue;
    const std::uint64_t mixed = static_cast<std::uint64_t>(event.bytes) * kGoldenRatio;
    signature = (signature << 8) + (mixed ^ (mixed >> 32));
    visit(event.id, signature);
  }
}

bool take_same_path(const Recording& a, const Recording& b) {
  return a.roles == b.roles && std::ranges::equal(a.events, b.events, [](Event first, const Event& second) {
           if (first.sign() != 0) first.bytes = second.bytes;
           return first == second;
         });
}

std::vector<Bytes> sizes_of(const Recording& recording) {
  std::vector<Bytes> sizes(recording.roles.size());
  for (const Event& event : recording.events) {
    if (event.kind == Event::Kind::allocate) sizes[event.id] = event.bytes;
  }
  return sizes;
}

}  // namespace

ResizableRecording::ResizableRecording(const Scenario& scenario, Workload workload,
                                       std::shared_ptr<const Recording> recording)
    : scenario_(&scenario), workload_(std::move(workload)), whole_(std::move(recording)) {}

// A tensor that grows with the depth too, such as the router logits of all layers, has no twin.
std::optional<ResizableRecording::Twins> ResizableRecording::find_twins() const {
  std::optional<ShallowPair> pair = shallow_pair(*scenario_);
  if (!pair) return std::nullopt;
  Recording pattern = record_training(pair->deeper, workload_);
  std::unordered_map<std::uint64_t, StorageId> firsts;
  std::vector<StorageId> of_pattern(pattern.roles.size(), kNoTwin);
  for_each_signature(pattern, [&](StorageId storage, std::uint64_t signature) {
    of_pattern[storage] = firsts.try_emplace(signature, storage).first->second;
  });
  bool is_complete = true;
  std::vector<StorageId> of_whole(whole_->roles.size(), kNoTwin);
  for_each_signature(*whole_, [&](StorageId storage, std::uint64_t signature) {
    const auto first = firsts.find(signature);
    is_complete &= first != firsts.end();
    if (is_complete) of_whole[storage] = first->second;
  });
  if (!is_complete) return std::nullopt;
  return Twins{std::move(pair->deeper), std::move(pattern), std::move(of_pattern), std::move(of_whole)};
}

std::optional<Recording> ResizableRecording::resized_to(const Workload& workload) {
  if (workload.rank != workload_.rank) return std::nullopt;
  if (!std::exchange(has_sought_twins_, true)) twins_ = find_twins();
  if (!twins_) return std::nullopt;
  const auto& [first_layers, pattern, of_pattern, of_whole] = *twins_;
  const Recording sample = record_training(first_layers, workload);
  if (!take_same_path(pattern, sample)) return std::nullopt;
  const std::vector<Bytes> before = sizes_of(pattern);
  const std::vector<Bytes> sizes = sizes_of(sample);
  for (StorageId storage = 0; storage < sizes.size(); ++storage) {
    const StorageId twin = of_pattern[storage];
    if (sizes[storage] != (twin == kNoTwin ? before[storage] : sizes[twin])) return std::nullopt;
  }
  Recording resized = *whole_;
  resized.step.clear();
  for (Event& event : resized.events) {
    if (event.sign() != 0 && of_whole[event.id] != kNoTwin) event.bytes = sizes[of_whole[event.id]];
  }
  return resized;
}

}  // namespace memplan
