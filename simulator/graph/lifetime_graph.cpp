#include "simulator/graph/lifetime_graph.hpp"

#include <algorithm>
#include <boost/graph/compressed_sparse_row_graph.hpp>
#include <boost/range/iterator_range.hpp>
#include <cstdint>
#include <utility>

namespace memplan {
namespace {

// The caching allocator rounds every request up to this (CUDACachingAllocator.cpp, kMinBlockSize).
constexpr Bytes kMinBlockSize = 512;

using Vertex = std::uint32_t;

// The graph is stored transposed: a vertex's row lists the makers of the storages whose edges end there. The events
// give the releases in just that order, so the rows fill in one pass with no sorting, and a sweep needs no memory.
// An operator makes one storage, so the maker also identifies an edge's storage and its weight.
using Rows = boost::compressed_sparse_row_graph<boost::directedS, boost::no_property, boost::no_property,
                                                boost::no_property, Vertex, Vertex>;

bool is_mark(const Event& event) { return event.kind == Event::Kind::phase || event.kind == Event::Kind::step_end; }

// The vertices of a recording, of which the last stands for its end.
class Schedule {
 public:
  explicit Schedule(const Recording& recording) : events_(recording.events.data()) {
    constexpr std::size_t kUsualMarks = 64;
    positions_.reserve(recording.roles.size() + kUsualMarks);
    for (std::uint32_t position = 0; const Event& event : recording.events) {
      if (event.kind == Event::Kind::allocate) {
        positions_.push_back(position);
      } else if (is_mark(event)) {
        storages_before_marks_.push_back(static_cast<StorageId>(storages()));
        positions_.push_back(position);
      }
      ++position;
    }
  }

  Vertex end() const { return static_cast<Vertex>(positions_.size()); }
  std::size_t storages() const { return positions_.size() - storages_before_marks_.size(); }
  const Event& event_of(Vertex vertex) const { return events_[positions_[vertex]]; }

  // Storages are numbered in program order, so only the marks of phases and steps set the two numberings apart.
  Vertex maker_of(StorageId storage) const {
    const auto later_marks = std::ranges::upper_bound(storages_before_marks_, storage);
    return storage + static_cast<Vertex>(later_marks - storages_before_marks_.begin());
  }

 private:
  const Event* events_;
  std::vector<std::uint32_t> positions_;  // in the events, by vertex
  std::vector<StorageId> storages_before_marks_;
};

// Yields the edges as (end, maker), in the order of their ends, so that they are never held in a list. The storages
// that are never released come last.
class EdgeIterator {
 public:
  EdgeIterator() = default;  // past the last edge
  EdgeIterator(const Recording& recording, const Schedule& schedule, std::vector<std::uint8_t>& is_released)
      : next_(recording.events.data()),
        last_(next_ + recording.events.size()),
        schedule_(&schedule),
        is_released_(&is_released) {
    ++*this;
  }

  const std::pair<Vertex, Vertex>* operator->() const { return &edge_; }
  bool operator==(const EdgeIterator& other) const { return schedule_ == other.schedule_; }

  [[gnu::always_inline]] EdgeIterator& operator++() {
    while (next_ != last_) {
      const Event& event = *next_++;
      if (event.sign() < 0) return yield(event.id);
      if (event.sign() > 0) {
        ++edge_.first;
      } else if (is_mark(event)) {
        first_since_mark_ = ++edge_.first - ++marks_;
      }
    }
    while (survivor_ < is_released_->size()) {
      if ((*is_released_)[survivor_++] == 0) return yield(survivor_ - 1);
    }
    schedule_ = nullptr;
    return *this;
  }

 private:
  EdgeIterator& yield(StorageId storage) {
    (*is_released_)[storage] = 1;
    // Most storages are released in the phase that made them, and their makers take no search.
    edge_.second = storage >= first_since_mark_ ? storage + marks_ : schedule_->maker_of(storage);
    return *this;
  }

  const Event* next_ = nullptr;
  const Event* last_ = nullptr;
  const Schedule* schedule_ = nullptr;
  std::vector<std::uint8_t>* is_released_ = nullptr;
  Vertex marks_ = 0;  // that have been passed
  StorageId first_since_mark_ = 0;
  StorageId survivor_ = 0;
  std::pair<Vertex, Vertex> edge_;
};

Rows rows_of(const Recording& recording, const Schedule& schedule) {
  std::vector<std::uint8_t> is_released(schedule.storages());
  return {boost::edges_are_sorted, EdgeIterator(recording, schedule, is_released), EdgeIterator(), schedule.end() + 1,
          static_cast<Vertex>(schedule.storages())};
}

bool is_in_ram(const Event& allocation) { return allocation.place == Place::host || allocation.place == Place::pinned; }

}  // namespace

class LifetimeGraph::Impl {
 public:
  explicit Impl(const Recording& recording)
      : recording_(recording), schedule_(recording), rows_(rows_of(recording, schedule_)) {}

  // Moves a cut through the program. `weigh(allocation, sign)` hears of each edge that enters or leaves it, and then
  // `visit(event)` of the operator that it has reached.
  template <typename Weigh, typename Visit>
  void sweep(Weigh weigh, Visit visit) const {
    for (Vertex vertex = 0; vertex < schedule_.end(); ++vertex) {
      for (const Vertex maker : makers_of_edges_into(vertex)) weigh(schedule_.event_of(maker), -1);
      const Event& event = schedule_.event_of(vertex);
      if (event.kind == Event::Kind::allocate) weigh(event, 1);
      visit(event);
    }
  }

  // Visits the allocation of each storage on the device whose edge crosses the cut at the maker of `storage`.
  template <typename Visit>
  void for_each_alive_at(StorageId storage, Visit visit) const {
    const Vertex cut = schedule_.maker_of(storage);
    for (Vertex vertex = cut + 1; vertex <= schedule_.end(); ++vertex) {
      for (const Vertex maker : makers_of_edges_into(vertex)) {
        if (maker <= cut && schedule_.event_of(maker).place == Place::device) visit(schedule_.event_of(maker));
      }
    }
  }

  const Event& allocation_of(StorageId storage) const { return schedule_.event_of(schedule_.maker_of(storage)); }
  bool is_workspace(const Event& allocation) const { return recording_.is_workspace(allocation); }
  std::size_t role_of(const Event& allocation) const {
    return static_cast<std::size_t>(recording_.roles[allocation.id]);
  }

 private:
  boost::iterator_range<Rows::adjacency_iterator> makers_of_edges_into(Vertex vertex) const {
    return boost::make_iterator_range(boost::adjacent_vertices(vertex, rows_));
  }

  const Recording& recording_;
  Schedule schedule_;
  Rows rows_;
};

LifetimeGraph::LifetimeGraph(const Recording& recording) : impl_(std::make_unique<Impl>(recording)) {}

LifetimeGraph::~LifetimeGraph() = default;

TensorTotals LifetimeGraph::totals() const {
  TensorTotals totals;
  Bytes tensors = 0;
  Bytes workspaces = 0;
  Bytes host = 0;
  Bytes* peak = &totals.phase_peak.front().emplace(0);
  const auto weigh = [&](const Event& allocation, int sign) {
    if (allocation.place == Place::device) {
      (impl_->is_workspace(allocation) ? workspaces : tensors) += sign * round_up(allocation.bytes, kMinBlockSize);
    } else if (is_in_ram(allocation)) {
      host += sign * allocation.bytes;
    }
  };
  impl_->sweep(weigh, [&](const Event& event) {
    if (event.kind == Event::Kind::phase) {
      std::optional<Bytes>& entered = totals.phase_peak[event.id];
      peak = &entered.emplace(entered.value_or(0));
    } else if (event.kind == Event::Kind::step_end) {
      totals.resident = tensors;
      totals.host_resident = host;
    }
    *peak = std::max(*peak, tensors);
    totals.peak_with_workspaces = std::max(totals.peak_with_workspaces, tensors + workspaces);
  });
  return totals;
}

LiveCut LifetimeGraph::heaviest_cut() const {
  LiveCut heaviest;
  for_each_cut([&](const LiveCut& cut) {
    if (cut.device > heaviest.device) heaviest = cut;
  });
  return heaviest;
}

void LifetimeGraph::for_each_cut(const std::function<void(const LiveCut&)>& visit) const {
  LiveCut cut;
  const auto weigh = [&](const Event& allocation, int sign) {
    if (allocation.place == Place::device) {
      cut.device += sign * allocation.bytes;
      cut.by_role[impl_->role_of(allocation)] += sign * allocation.bytes;
    } else if (is_in_ram(allocation)) {
      cut.host += sign * allocation.bytes;
    }
  };
  impl_->sweep(weigh, [&](const Event& event) {
    cut.event = event;
    if (event.kind == Event::Kind::phase) cut.phase = static_cast<Phase>(event.id);
    visit(cut);
  });
}

std::vector<StorageId> LifetimeGraph::alive_at(StorageId storage) const {
  std::vector<StorageId> alive;
  impl_->for_each_alive_at(storage, [&](const Event& allocation) { alive.push_back(allocation.id); });
  std::ranges::sort(alive);
  return alive;
}

RoleBytes LifetimeGraph::bytes_by_role_at(StorageId storage) const {
  RoleBytes bytes{};
  impl_->for_each_alive_at(storage,
                           [&](const Event& allocation) { bytes[impl_->role_of(allocation)] += allocation.bytes; });
  return bytes;
}

Bytes LifetimeGraph::bytes_of(StorageId storage) const { return impl_->allocation_of(storage).bytes; }

}  // namespace memplan
