#include "cli/reports/memory_snapshot.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "cli/reports/pickle.hpp"
#include "simulator/analysis/breakdown.hpp"

namespace memplan {
namespace {

using Segments = std::vector<SegmentSnapshot>;

// The parts of `segments` that `others` do not cover.
Segments beyond(const Segments& segments, const Segments& others) {
  Segments parts;
  auto other = others.begin();
  for (const SegmentSnapshot& segment : segments) {
    const Address end = segment.address + segment.size;
    for (Address start = segment.address; start < end;) {
      while (other != others.end() && other->address + other->size <= start) ++other;
      const Address covered = other == others.end() ? end : std::clamp(other->address, start, end);
      if (covered > start) parts.push_back({start, covered - start, segment.stream});
      start = covered == end ? end : other->address + other->size;
    }
  }
  return parts;
}

// The viewer shows each of the allocator's blocks, so the copies of a bundle become storages of their own.
Recording taken_apart(Recording recording) {
  std::map<StorageId, StorageId> first_copies;
  for (const Event& event : std::exchange(recording.events, {})) {
    if (!is_taken_apart(event)) {
      recording.events.push_back(event);
      continue;
    }
    if (event.sign() > 0) {
      first_copies[event.id] = static_cast<StorageId>(recording.roles.size());
      recording.roles.insert(recording.roles.end(), event.blocks, Role{recording.roles[event.id]});
      recording.origins.insert(recording.origins.end(), event.blocks, Origin{recording.origins[event.id]});
    }
    for (StorageId copy = 0; copy < event.blocks; ++copy) {
      recording.events.push_back(
          {event.bytes / event.blocks, first_copies.at(event.id) + copy, event.kind, event.place, event.stream});
    }
  }
  return recording;
}

class Writer {
 public:
  Writer(const Recording& recording, const Cluster& cluster)
      : recording_(recording), cluster_(cluster), replay_(cluster.allocator, cluster.capacity()) {}

  std::string write() {
    pickle_.put_dictionary([&] {
      pickle_.put("device_traces");
      pickle_.put_list([&] { pickle_.put_list([&] { put_trace(); }); });
      pickle_.put("segments");
      pickle_.put_list([&] {
        for (const SegmentSnapshot& segment : replay_.allocator().snapshot()) put_segment(segment);
      });
    });
    return pickle_.finish();
  }

 private:
  void put_frames(const Event* event) {
    pickle_.put("frames");
    if (event == nullptr) return pickle_.put_list([] {});
    const std::string tensor = recording_.describe(event->id);
    const std::string module = recording_.module_of(event->id);
    const std::string role(name_of(recording_.roles[event->id]));
    pickle_.put_shared(tensor + module + role, [&] {
      pickle_.put_list([&] {
        for (const auto& frame : {std::pair(tensor, module), std::pair(role, std::string("role"))}) {
          pickle_.put_dictionary([&] {
            pickle_.put("name", frame.first);
            pickle_.put("filename", frame.second);
            pickle_.put("line", 0);
          });
        }
      });
    });
  }

  void put_entry(const std::string& action, Address address, Bytes size, int stream, const Event* event = nullptr) {
    pickle_.put_dictionary([&] {
      pickle_.put("action", action);
      pickle_.put(action == "oom" ? "device_free" : "addr", address);
      pickle_.put("size", size);
      pickle_.put("stream", stream);
      put_frames(event);
    });
  }

  void put_segment_changes() {
    const bool expands = cluster_.allocator.expandable_segments;
    const Segments now = replay_.allocator().snapshot();
    for (const SegmentSnapshot& part : beyond(segments_, now)) {
      put_entry(expands ? "segment_unmap" : "segment_free", part.address, part.size, part.stream);
    }
    for (const SegmentSnapshot& part : beyond(now, segments_)) {
      put_entry(expands ? "segment_map" : "segment_alloc", part.address, part.size, part.stream);
    }
    segments_ = now;
  }

  void put_trace() {
    Count driver_calls = 0;
    for (std::size_t i = 0; i < recording_.events.size(); ++i) {
      const Event& event = recording_.events[i];
      if (event.place != Place::device) continue;
      const Address freed = event.sign() < 0 ? replay_.address_of(event.id) : 0;
      const DeviceUse& use = replay_.advance(recording_, i + 1);
      if (driver_calls != replay_.allocator().driver_calls()) put_segment_changes();
      driver_calls = replay_.allocator().driver_calls();
      if (use.failure) {
        return put_entry("oom", cluster_.capacity() - use.failure->reserved, event.bytes,
                         static_cast<int>(event.stream), &event);
      }
      if (event.sign() > 0) {
        alive_[replay_.address_of(event.id)] = &event;
        put_entry("alloc", replay_.address_of(event.id), event.bytes, static_cast<int>(event.stream), &event);
      } else if (event.sign() < 0) {
        const Event* made = alive_.extract(freed).mapped();
        for (const char* action : {"free_requested", "free_completed"}) {
          put_entry(action, freed, made->bytes, static_cast<int>(made->stream), made);
        }
      }
    }
  }

  void put_block(Address address, Bytes size, const Event* event) {
    pickle_.put_dictionary([&] {
      pickle_.put("address", address);
      pickle_.put("size", size);
      pickle_.put("requested_size", event != nullptr ? event->bytes : 0);
      pickle_.put("state", std::string(event != nullptr ? "active_allocated" : "inactive"));
      put_frames(event);
    });
  }

  void put_segment(const SegmentSnapshot& segment) {
    Bytes allocated = 0;
    Bytes requested = 0;
    pickle_.put_dictionary([&] {
      pickle_.put("blocks");
      pickle_.put_list([&] {
        Address next = segment.address;
        for (const BlockSnapshot& block : segment.blocks) {
          const auto owner = alive_.find(block.address);
          if (owner == alive_.end()) continue;
          if (block.address > next) put_block(next, block.address - next, nullptr);
          put_block(block.address, block.size, owner->second);
          next = block.address + block.size;
          allocated += block.size;
          requested += owner->second->bytes;
        }
        if (next < segment.address + segment.size) put_block(next, segment.address + segment.size - next, nullptr);
      });
      pickle_.put("device", 0);
      pickle_.put("address", segment.address);
      pickle_.put("total_size", segment.size);
      pickle_.put("allocated_size", allocated);
      pickle_.put("active_size", allocated);
      pickle_.put("requested_size", requested);
      pickle_.put("stream", segment.stream);
      pickle_.put("segment_type", std::string(segment.small ? "small" : "large"));
      pickle_.put("segment_pool_id");
      pickle_.put_list([&] {
        for (int i = 0; i < 2; ++i) pickle_.put(Count{0});
      });
      put_frames(nullptr);
    });
  }

  const Recording& recording_;
  const Cluster& cluster_;
  DeviceReplay replay_;
  Pickle pickle_;
  Segments segments_;
  std::map<Address, const Event*> alive_;
};

}  // namespace

std::string memory_snapshot(const Report& report) {
  return Writer(taken_apart(record_fullest_rank(report)), report.scenario.cluster).write();
}

}  // namespace memplan
