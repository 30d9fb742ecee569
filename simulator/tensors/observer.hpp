#pragma once

#include <functional>
#include <initializer_list>

#include "simulator/tensors/tensor.hpp"

namespace memplan {

using Inputs = std::initializer_list<std::reference_wrapper<const Tensor>>;

// Sees what the event list leaves out, as PyTorch's profiler callbacks do (record_function.h, RecordFunctionCallback).
// It is set before the first tensor is made, and must not make, keep or drop a tensor itself.
class Observer {
 public:
  // Thrown from `before_backward`, it ends the run there. The other calls may come from destructors.
  struct SeenEnough {};

  virtual ~Observer() = default;

  virtual void on_phase(Phase /*phase*/) {}

  virtual void on_new_tensor(TensorImpl& /*tensor*/) {}
  virtual void on_dropped_tensor(const TensorImpl& /*tensor*/) {}

  // The storage's first tensor already exists.
  virtual void on_allocation(Storage& /*storage*/, const Origin& /*origin*/) {}
  virtual void on_release(const Storage& /*storage*/) {}

  // An operator has run, whether or not it goes on the tape. Any of the tensors in the lists may be empty.
  virtual void on_operator(const Tensor& /*output*/, Inputs /*inputs*/, Inputs /*saved*/) {}

  // Around a node's backward, which reads its incoming gradient and what it has saved. A checkpoint's nests others.
  virtual void before_backward(const Node& /*node*/) {}
  virtual void after_backward(const Node& /*node*/) {}
};

}  // namespace memplan
