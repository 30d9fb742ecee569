#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "model_specs/hardware/device.hpp"
#include "model_specs/versions/behaviour.hpp"
#include "simulator/tensors/observer.hpp"
#include "simulator/tensors/recording.hpp"
#include "simulator/tensors/tensor.hpp"

namespace memplan {

class Bundle;
class Holding;
class Module;
class SavedTensorHooks;

// Where strategies attach to a model, as PyTorch's hooks let the real ones.
class Hooks {
 public:
  virtual ~Hooks() = default;
  virtual Tensor before_forward(const Module& /*module*/, const Tensor& input) { return input; }
  virtual void before_borrowing(const Module& /*module*/) {}
  // For code that reads a parameter where no module's hook has gathered it.
  virtual void while_gathered(int /*parameter*/, const std::function<void()>& use) { use(); }
  virtual void after_forward(const Module& /*module*/, Tensor& /*output*/) {}
  // Around a block and its checkpoint.
  virtual Tensor before_block(const Module& /*block*/, const Tensor& input) { return input; }
  virtual void after_block(const Module& /*block*/, Tensor& /*output*/) {}
  // A reentrant checkpoint has run a block again on these leaves, and has their gradients.
  virtual void after_recomputation(const Tensor& /*hidden*/, const Tensor& /*mask*/) {}
  virtual bool stops_at_leaves() const { return true; }
  virtual void after_gradient(int /*parameter*/) {}
};

// What new tensors and work are put down to. Backward runs each operator in the scope that it had in forward.
struct Scope {
  ModuleId module = kNoModule;
  Role role = Role::activations;
  std::uint16_t repeats = 1;  // the real operators that each one here stands for
};

// PyTorch's thread-local state. Tensors live and die inside one Runtime, and a thread has one at a time.
struct Runtime {
  Runtime(Recording& recording, const Device& device, const Behaviour& behaviour);
  ~Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  void record(Event::Kind kind, Bytes bytes = 0) { recording.events.push_back({.bytes = bytes, .kind = kind}); }
  // The device is taken to lag behind the host, so a free that waits for a stream ends only once the host has waited.
  void record_event(Stream queue) { recording.events.push_back({.kind = Event::Kind::stream_event, .stream = queue}); }
  void limit_events(Stream queue, Count most) {
    recording.events.push_back({.bytes = most, .kind = Event::Kind::stream_wait, .stream = queue});
  }
  void enter(Phase phase) {
    if (!recording.keeps_events) recording.events.clear();
    recording.events.push_back({.id = static_cast<StorageId>(phase), .kind = Event::Kind::phase});
    if (observer != nullptr) observer->on_phase(phase);
  }

  template <typename Number>
  void spend(double Work::*kind, Number amount) {
    work.*kind += static_cast<double>(amount) * scope.repeats;
  }

  // A kernel's two inputs and its output have to fit in the cache together.
  double Work::*traffic_of(Bytes tensor) const {
    return 3 * tensor <= cache_bytes ? &Work::cached_bytes : &Work::memory_bytes;
  }

  Recording& recording;
  const Device& device;
  const Behaviour& behaviour;

  Work work;  // of the present pass
  Scope scope;
  Stream stream = Stream::compute;
  Hooks* module_hooks = nullptr;
  Hooks* gradient_hooks = nullptr;
  SavedTensorHooks* saved_tensor_hooks = nullptr;
  Observer* observer = nullptr;
  Bundle* bundle = nullptr;
  std::vector<const Holding*> holdings;  // that are alive
  bool training = true;
  bool adapters_are_off = false;
  bool grad_enabled = true;
  bool in_backward = false;  // autograd has its own thread, and so its own cuBLAS workspace
  bool zero3_linear = false;
  bool accumulates_in_products = false;  // Transformer Engine adds a weight's gradient straight into Megatron's buffer
  bool separates_workspaces = false;
  Bytes cache_bytes = device.cache();
  Count ranks_per_node = 1;
  std::uint64_t next_sequence = 0;
  ModuleId next_module = 0;

  std::optional<DType> autocast;
  std::vector<Tensor> autocast_weights;  // those that hold an `autocast_copy`

  // Made at first use and never freed.
  Tensor blas_workspace;
  Tensor backward_blas_workspace;
  Tensor ascend_causal_mask;

  static inline thread_local constinit Runtime* current = nullptr;
};

inline Runtime& runtime() { return *Runtime::current; }

// Python's `with`: changes a piece of the runtime's state until the end of the block.
template <typename T>
class [[nodiscard]] Scoped {
 public:
  Scoped(T& slot, std::type_identity_t<T> value) : slot_(slot), outer_(std::exchange(slot, value)) {}
  ~Scoped() { slot_ = outer_; }
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;

 private:
  T& slot_;
  T outer_;
};

}  // namespace memplan
