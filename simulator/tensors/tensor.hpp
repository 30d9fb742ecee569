#pragma once

#include <cstdint>

#include "model_specs/families/dtype.hpp"
#include "simulator/tensors/recording.hpp"
#include "simulator/tensors/recycled.hpp"
#include "simulator/tensors/ref.hpp"
#include "simulator/tensors/shape.hpp"

namespace memplan {

class Node;
struct Storage;
struct TensorImpl;

void destroy(Node* node);
void destroy(Storage* storage);  // records the free
void destroy(TensorImpl* tensor);

struct Storage : Recycled {
  int references = 0;
  std::uint32_t slot = 0;  // for an Observer's use
  Event allocation;
  const char* op = "";  // that made it
  bool used_on_other_stream = false;
  bool has_python_object = false;  // It outlives its last name and holds a reference, so autograd never adds into it.
};

struct TensorImpl : Recycled {
  TensorImpl(DType dtype, const Layout& layout, Ref<Storage> storage);

  int references = 0;
  DType dtype;
  bool is_view = false;       // a view keeps its base alive, so autograd never adds into it
  bool is_offset = false;     // It starts inside its storage, as each part of a split but the first does.
  bool is_of_weight = false;  // a view of stacked experts
  bool requires_grad = false;
  std::uint8_t copies = 1;  // of a parameter in a bundle, and of its gradient
  std::uint8_t parts = 1;   // how many small tensors it stands for, among those that a node saves
  int parameter = -1;       // its index in the model, if it is one
  std::uint32_t slot = 0;   // for an Observer's use
  Layout layout;
  Ref<Storage> storage;
  Ref<Node> grad_fn;
  Node* accumulator = nullptr;  // of a leaf, while a graph holds it
  Ref<TensorImpl> grad;
  Ref<TensorImpl> autocast_copy;
};

// A counted handle, like a Python variable: the lifetime ends when the last handle to the storage is dropped.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(Ref<TensorImpl> impl) : impl_(std::move(impl)) {}

  void reset() { impl_.reset(); }
  explicit operator bool() const { return static_cast<bool>(impl_); }
  const Ref<TensorImpl>& impl() const { return impl_; }

  const Layout& layout() const { return impl_->layout; }
  const Shape& shape() const { return impl_->layout.sizes; }
  Count size(int dim) const { return shape()[dim]; }
  Count numel() const { return shape().numel(); }
  DType dtype() const { return impl_->dtype; }
  Bytes bytes() const { return numel() * size_of(dtype()); }
  Count copies() const { return impl_->copies; }
  Count numel_of_copies() const { return numel() * copies(); }
  bool has_data() const { return static_cast<bool>(impl_->storage); }
  Place place() const { return has_data() ? impl_->storage->allocation.place : Place::device; }
  bool is_on_device() const { return has_data() && impl_->storage->allocation.place == Place::device; }

  bool requires_grad() const { return impl_->requires_grad; }
  void set_requires_grad(bool requires_grad = true) const { impl_->requires_grad = requires_grad; }
  Tensor grad() const { return Tensor(impl_->grad); }
  void set_grad(const Tensor& grad) const { impl_->grad = grad.impl_; }

  // Other handles to the same storage, outside autograd.
  Tensor detach() const;
  Tensor alias(const Layout& layout) const;
  Tensor alias(const Shape& shape) const { return alias(Layout::contiguous(shape)); }

  // `tensor.data = other`: everyone who holds this tensor now sees the other's storage.
  void set_data(const Tensor& other) const;
  void drop_data() const { impl_->storage = {}; }

  void set_role(Role role) const;
  void record_stream() const;  // tells the allocator that the current stream uses it

 private:
  Ref<TensorImpl> impl_;
};

// These allocate. `op` names the tensor in reports, and must be a literal.
Tensor empty(const char* op, const Layout& layout, DType dtype, Place place = Place::device);
inline Tensor empty(const char* op, const Shape& shape, DType dtype, Place place = Place::device) {
  return empty(op, Layout::contiguous(shape), dtype, place);
}
Tensor empty_like(const char* op, const Tensor& like, DType dtype);
inline Tensor empty_like(const char* op, const Tensor& like) { return empty_like(op, like, like.dtype()); }
Tensor buffer(const char* op, Role role, Count numel, DType dtype, Place place = Place::device);
// `numel` counts the elements of all the copies.
Tensor buffer_of_copies(const char* op, Role role, Count copies, Count numel, DType dtype, Place place = Place::device);
Tensor workspace(const char* op, const Shape& shape, DType dtype);

Tensor without_data(const Shape& shape, DType dtype);

// Makes the storage stand for so many of its size. To all who watch, it is freed and allocated anew.
void multiply(Storage& storage, DType dtype, Count copies);

}  // namespace memplan
