#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "simulator/tensors/holding.hpp"
#include "simulator/tensors/observer.hpp"

namespace memplan {

using ObjectId = std::uint32_t;

// Who refers to which of the device's storages at one moment.
//
// A holder refers to storages, or to the autograd nodes that have saved them. Views are folded into their storage. The
// tape's own links between nodes are left out: through them the loss would hold every activation, which explains
// nothing. So is a pass's reference to what outlasts the pass, such as a node's to the weight that it has saved.
//
// A model's states are thousands of storages. Those that have the same dtype and the same single holder, which does
// more than borrow them, are one object.
struct HeapSnapshot {
  enum class Kind : std::uint8_t { holder, node, storage };

  struct Object {
    Kind kind = Kind::holder;
    Holder holder = Holder::running_code;  // only of a holder
    Origin origin;                         // of a storage; a node has its operator and its module
    Bytes bytes = 0;                       // only of a storage
  };

  std::vector<Object> objects;
  std::vector<std::pair<ObjectId, ObjectId>> references;  // from, to; a pair may occur more than once
  Phase phase = Phase::setup;
};

// Follows a run's tensors, and takes a snapshot just after one storage has been allocated.
class HeapProfiler : public Observer {
 public:
  explicit HeapProfiler(StorageId moment) : moment_(moment) {}

  // Empty until the run has got that far. It has every storage that is then on the device, and each has a holder.
  const std::optional<HeapSnapshot>& snapshot() const { return snapshot_; }

  void on_phase(Phase phase) override { phase_ = phase; }
  void on_new_tensor(TensorImpl& tensor) override;
  void on_dropped_tensor(const TensorImpl& tensor) override;
  void on_allocation(Storage& storage, const Origin& origin) override;
  void on_release(const Storage& storage) override;

 private:
  StorageId moment_;
  Phase phase_ = Phase::setup;
  std::vector<const TensorImpl*> tensors_;  // by slot; null where the slot is free
  std::vector<Origin> origins_;             // of the storages, by slot
  std::vector<std::uint32_t> free_tensor_slots_;
  std::vector<std::uint32_t> free_storage_slots_;
  std::optional<HeapSnapshot> snapshot_;
};

}  // namespace memplan
