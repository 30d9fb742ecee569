#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "simulator/tensors/runtime.hpp"
#include "simulator/tensors/tensor.hpp"

namespace memplan {

inline constexpr std::size_t kMaxInputs = 4;
inline constexpr std::size_t kMaxSaved = 6;

using Gradients = std::array<Tensor, kMaxInputs>;

// The `op` of the node that stores a leaf's gradient.
inline constexpr char kAccumulateGrad[] = "accumulate_grad";

// May take what a node has saved, and then has to put it back before the node runs.
class SavedTensorHooks {
 public:
  virtual ~SavedTensorHooks() = default;
  virtual void before_kernel(Inputs /*saved*/) {}
  virtual void pack(Node& node) = 0;
  virtual void unpack(Node& node) = 0;
  virtual void forget(const Node& node) = 0;  // It ends without having run.
  // Around each node of a backward pass that begins while these hooks are set.
  virtual void before_node(Node& /*node*/) {}
  virtual void after_node() {}
};

// One operator on the tape. Backward runs nodes as PyTorch's engine does: of those that are ready, the newest first.
class Node : public Recycled {
 public:
  virtual ~Node() {
    if (packed_by) packed_by->forget(*this);
  }

  // The gradient of each input. The engine sums away broadcast dimensions, and casts to the input's dtype.
  virtual Gradients apply(const Tensor& grad) = 0;

  // A copy of all that it holds apart from the fields below, or null if there can be no tensor in that.
  virtual std::shared_ptr<const void> copy_captures() const { return nullptr; }

  bool needs(std::size_t input) const { return static_cast<bool>(inputs[input]); }

  int references = 0;
  int pending = 0;  // consumers that have yet to hand in a gradient
  std::uint64_t sequence = 0;
  const char* op = "";  // of an operator that made a tensor, if there is an Observer
  Scope scope;
  Shape output_shape;
  DType output_dtype = DType::fp32;
  bool is_checkpoint = false;
  std::array<Ref<Node>, kMaxInputs> inputs;
  std::array<Tensor, kMaxSaved> saved;  // released once the node has run
  Tensor incoming;
  std::shared_ptr<SavedTensorHooks> packed_by;
  std::size_t packed_as = 0;
};

inline bool needs_grad(Inputs inputs) {
  if (!runtime().grad_enabled) return false;
  for (const Tensor& input : inputs) {
    if (input && input.requires_grad()) return true;
  }
  return false;
}

void attach(Node* node, const Tensor& output, Inputs inputs, Inputs saved);

// Puts an operator on the tape, if one of its inputs needs a gradient. `backward(node, grad)` returns Gradients.
// What it captures lives as long as the graph does; what is `saved` lives until it has run.
template <typename Backward>
void on_backward(const Tensor& output, Inputs inputs, Inputs saved, Backward backward) {
  struct Operator final : Node {
    explicit Operator(Backward backward) : backward(std::move(backward)) {}
    Gradients apply(const Tensor& grad) override { return backward(*this, grad); }
    std::shared_ptr<const void> copy_captures() const override {
      if constexpr (!std::is_trivially_copyable_v<Backward>) return std::make_shared<Backward>(backward);
      return nullptr;
    }
    Backward backward;
  };
  static_assert(sizeof(Operator) <= Recycled::kLargest);
  if (Observer* observer = runtime().observer) observer->on_operator(output, inputs, saved);
  if (needs_grad(inputs)) attach(new Operator(std::move(backward)), output, inputs, saved);
}

// A built-in operator saves its inputs before its kernel runs (torch/csrc/autograd/generated/VariableType_*.cpp), so a
// recomputation that ends with it never makes its output. The operators that can end a block call this first.
inline void before_kernel(Inputs inputs, Inputs saved) {
  if (SavedTensorHooks* hooks = runtime().saved_tensor_hooks; hooks && needs_grad(inputs)) hooks->before_kernel(saved);
}

// Says that the node of `output`, if it has one, stands for a whole block, whose inputs it has saved.
void mark_as_checkpoint(const Tensor& output);

// For an operator whose inputs get the output's gradient as it is.
inline void pass_gradient(const Tensor& output, Inputs inputs) {
  on_backward(output, inputs, {}, [](const Node& node, const Tensor& grad) {
    return Gradients{node.needs(0) ? grad : Tensor(), node.needs(1) ? grad : Tensor()};
  });
}

// A new gradient for each input that needs one.
inline Gradients like_inputs(const char* op, const Node& node) {
  Gradients grads;
  for (std::size_t i = 0; i < kMaxInputs; ++i) {
    if (node.needs(i)) grads[i] = empty(op, node.inputs[i]->output_shape, node.inputs[i]->output_dtype);
  }
  return grads;
}

// The tensor if `wanted`: an operator saves only what the gradients that are needed depend on.
inline const Tensor& saved_if(bool wanted, const Tensor& tensor) {
  static const Tensor kNothing;
  return wanted ? tensor : kNothing;
}

void backward(const Tensor& output, const Tensor& grad);

}  // namespace memplan
