#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model_specs/families/dtype.hpp"
#include "simulator/tensors/shape.hpp"
#include "simulator/tensors/work.hpp"

namespace memplan {

enum class Phase : std::uint8_t { setup, forward, backward, optimizer_step, eval, save };
inline constexpr std::size_t kPhaseCount = 6;

enum class Place : std::uint8_t { device, host, pinned, nvme };

// Each has its own pool in the allocator. The last stands for the allocator that torch_npu can keep for workspaces.
enum class Stream : std::uint8_t { compute, cast, gather, reduce, offload, workspaces };

enum class Role : std::uint8_t {
  weights,
  gathered_weights,
  gradients,
  optimizer,
  communication,
  checkpoints,
  activations,
  logits,
  workspace
};
inline constexpr std::size_t kRoleCount = 9;

constexpr bool follows_batch(Role role) {
  return role == Role::checkpoints || role == Role::activations || role == Role::logits || role == Role::workspace;
}

constexpr std::string_view name_of(Phase phase) {
  constexpr std::array<std::string_view, kPhaseCount> kNames = {"setup",          "forward", "backward",
                                                                "optimizer_step", "eval",    "save"};
  return kNames[static_cast<std::size_t>(phase)];
}

constexpr std::string_view name_of(Role role) {
  constexpr std::array<std::string_view, kRoleCount> kNames = {"weights",     "gathered_weights", "gradients",
                                                               "optimizer",   "communication",    "checkpoints",
                                                               "activations", "logits",           "workspace"};
  return kNames[static_cast<std::size_t>(role)];
}

using StorageId = std::uint32_t;
using ModuleId = std::int32_t;
inline constexpr ModuleId kNoModule = -1;

struct Event {
  enum class Kind : std::uint8_t {
    allocate,
    free,
    free_after_stream,  // another stream has used the tensor
    stream_event,       // the host puts a CUDA event in the queue of `stream`
    stream_wait,        // it waits for the oldest in that queue if there are more than `bytes`
    synchronize,
    empty_cache,
    warm_up,  // `bytes` are allocated, if they can be, and freed at once
    phase,    // `id` is the Phase that starts
    step_end,
  };

  Bytes bytes = 0;
  StorageId id = 0;
  Kind kind = Kind::allocate;
  Place place = Place::device;
  Stream stream = Stream::compute;

  std::uint8_t blocks = 1;  // The storage of a bundle is this many equal requests to the allocator.

  // What it does to a sum of live bytes.
  int sign() const { return kind == Kind::allocate ? 1 : kind <= Kind::free_after_stream ? -1 : 0; }
  bool operator==(const Event& other) const = default;
};

// Who made a storage.
struct Origin {
  const char* op = "";
  Shape shape;
  ModuleId module = kNoModule;
  DType dtype = DType::fp32;

  std::string describe() const;  // as in `mm bfloat16[8, 4096]`
};

// A module's name with `*` for each index, which the same module of every layer then shares.
std::string without_indices(const std::string& module);

struct ParameterCounts {
  Count total = 0;
  Count trainable = 0;
};

// Where a micro-step, an evaluation batch or a save begins. Under Megatron a whole step is one part.
struct PartStart {
  std::size_t event = 0;
  Phase phase = Phase::forward;
  bool begins_step = false;
};

// The tensor lifetimes of one rank, in program order.
struct Recording {
  std::vector<Event> events;
  std::vector<Role> roles;         // by StorageId
  Bytes host_bytes_of_saver = 0;   // what rank 0 alone adds on the host while it saves
  Bytes host_bytes_of_loader = 0;  // and what one rank of each node adds while it loads
  std::vector<PartStart> parts;    // if the workload asks for them
  StepWork step;
  ParameterCounts parameters;  // of this rank's part of the model

  // Only failures and pictures need names.
  bool keeps_origins = false;
  bool keeps_events = true;     // If false, the events are dropped at the start of each phase.
  std::vector<Origin> origins;  // by StorageId
  std::vector<std::string> module_names;

  void begin_part(Phase phase, bool begins_step = false) { parts.push_back({events.size(), phase, begins_step}); }
  // It was allocated inside a kernel, and so is no tensor that the tracer could see.
  bool is_workspace(const Event& event) const { return roles[event.id] == Role::workspace; }
  std::string describe(StorageId storage) const { return origins[storage].describe(); }
  std::string module_of(StorageId storage) const;
};

}  // namespace memplan
