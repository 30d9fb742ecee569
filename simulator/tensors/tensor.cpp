#include "simulator/tensors/tensor.hpp"

#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/bundle.hpp"
#include "simulator/tensors/runtime.hpp"

namespace memplan {
namespace {

[[gnu::always_inline]] inline Tensor handle(const Layout& layout, DType dtype, Ref<Storage> storage) {
  auto* impl = new TensorImpl(dtype, layout, std::move(storage));
  if (Observer* observer = runtime().observer) observer->on_new_tensor(*impl);
  return Tensor(Ref(impl));
}

Tensor without_storage(const Layout& layout, DType dtype) { return handle(layout, dtype, {}); }

// Kept out of `allocate`, since a search calls that millions of times and never needs this.
[[gnu::noinline]] void tell_origin(Storage& storage, const Shape& shape, DType dtype) {
  Runtime& state = runtime();
  const Origin origin{storage.op, shape, state.scope.module, dtype};
  if (state.recording.keeps_origins) state.recording.origins.push_back(origin);
  if (state.observer != nullptr) state.observer->on_allocation(storage, origin);
}

[[gnu::always_inline]] inline void release(const Storage& storage) {
  Event& event = runtime().recording.events.emplace_back(storage.allocation);
  event.kind = storage.used_on_other_stream ? Event::Kind::free_after_stream : Event::Kind::free;
  if (Observer* observer = runtime().observer) observer->on_release(storage);
}

Tensor allocate(const char* op, const Layout& layout, DType dtype, Place place, Role role, std::uint8_t blocks = 1) {
  const Bytes bytes = layout.sizes.numel() * size_of(dtype);
  if (bytes == 0) return without_storage(layout, dtype);
  Runtime& state = runtime();
  Recording& recording = state.recording;
  // Made twice, since a copy of what was just written field by field would stall the processor.
  const auto allocation = [&, id = static_cast<StorageId>(recording.roles.size()), stream = state.stream] {
    return Event{bytes, id, Event::Kind::allocate, place, stream, blocks};
  };
  recording.events.emplace_back() = allocation();
  recording.roles.push_back(role);
  if (place == Place::device) {  // one kernel writes it, and another reads it
    state.spend(&Work::launches, role != Role::workspace ? blocks : 0);
    state.spend(state.traffic_of(bytes), 2 * bytes);
  }
  auto* storage = new Storage{.allocation = allocation(), .op = op};
  Tensor tensor = handle(layout, dtype, Ref(storage));
  if (recording.keeps_origins || state.observer != nullptr) tell_origin(*storage, layout.sizes, dtype);
  return tensor;
}

}  // namespace

TensorImpl::TensorImpl(DType dtype, const Layout& layout, Ref<Storage> storage)
    : dtype(dtype), layout(layout), storage(std::move(storage)) {}

void destroy(Storage* storage) {
  release(*storage);
  delete storage;
}

void multiply(Storage& storage, DType dtype, Count copies) {
  release(storage);
  Recording& recording = runtime().recording;
  Event& event = storage.allocation;
  const Shape shape{copies, event.bytes / size_of(dtype)};
  const Role role = recording.roles[event.id];
  event.id = static_cast<StorageId>(recording.roles.size());
  event.bytes *= copies;
  event.blocks = static_cast<std::uint8_t>(copies);
  recording.events.push_back(event);
  recording.roles.push_back(role);
  tell_origin(storage, shape, dtype);
}

[[gnu::noinline]] void destroy(TensorImpl* tensor) {
  if (Observer* observer = runtime().observer) observer->on_dropped_tensor(*tensor);
  delete tensor;
}

Tensor Tensor::detach() const { return handle(layout(), dtype(), impl_->storage); }

Tensor Tensor::alias(const Layout& layout) const {
  Tensor view = handle(layout, dtype(), impl_->storage);
  view.impl_->is_view = true;
  return view;
}

void Tensor::set_data(const Tensor& other) const {
  impl_->dtype = other.dtype();
  impl_->storage = other.impl_->storage;
}

void Tensor::set_role(Role role) const {
  if (has_data()) runtime().recording.roles[impl_->storage->allocation.id] = role;
}

void Tensor::record_stream() const {
  if (is_on_device() && impl_->storage->allocation.stream != runtime().stream) {
    impl_->storage->used_on_other_stream = true;
  }
}

Tensor empty(const char* op, const Layout& layout, DType dtype, Place place) {
  Tensor tensor = allocate(op, layout, dtype, place, runtime().scope.role);
  if (Bundle* bundle = runtime().bundle; bundle != nullptr && tensor.has_data()) bundle->watch(tensor);
  return tensor;
}

Tensor empty_like(const char* op, const Tensor& like, DType dtype) {
  const Layout& layout = like.layout();
  return layout.is_dense() ? empty(op, layout, dtype) : empty(op, Layout::elementwise(layout, layout), dtype);
}

Tensor buffer(const char* op, Role role, Count numel, DType dtype, Place place) {
  return allocate(op, Layout::contiguous({numel}), dtype, place, role);
}

Tensor buffer_of_copies(const char* op, Role role, Count copies, Count numel, DType dtype, Place place) {
  return allocate(op, Layout::contiguous({numel}), dtype, place, role, static_cast<std::uint8_t>(copies));
}

Tensor workspace(const char* op, const Shape& shape, DType dtype) {
  return allocate(op, Layout::contiguous(shape), dtype, Place::device, Role::workspace);
}

Tensor without_data(const Shape& shape, DType dtype) { return without_storage(Layout::contiguous(shape), dtype); }

}  // namespace memplan
