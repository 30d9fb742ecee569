#include "simulator/tensors/autograd.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "simulator/tensors/bundle.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

// Stores a leaf's gradient: it takes the incoming tensor if nobody else holds it, and adds in place from then on.
class AccumulateGrad final : public Node {
 public:
  explicit AccumulateGrad(Tensor leaf) : leaf_(std::move(leaf)) {
    leaf_.impl()->accumulator = this;
    sequence = std::numeric_limits<std::uint64_t>::max();
    op = kAccumulateGrad;
    scope = runtime().scope;
    output_shape = leaf_.shape();
    output_dtype = leaf_.dtype();
  }
  ~AccumulateGrad() override { leaf_.impl()->accumulator = nullptr; }

  Gradients apply(const Tensor& grad) override {
    const int parameter = leaf_.impl()->parameter;
    if (!leaf_.grad()) {
      const bool can_take = grad.impl().is_unique() && grad.layout().is_contiguous();
      leaf_.set_grad(can_take ? grad.detach() : empty("clone", grad.shape(), grad.dtype()));
      if (parameter >= 0) leaf_.grad().set_role(Role::gradients);
      multiply_gradient(leaf_.grad(), leaf_.copies());
    } else {
      spend_in_place(grad.bytes());
    }
    incoming = {};
    const Scoped whole_bundle(runtime().scope.repeats, 1);
    if (parameter >= 0 && runtime().gradient_hooks != nullptr) runtime().gradient_hooks->after_gradient(parameter);
    return {};
  }

  std::shared_ptr<const void> copy_captures() const override { return std::make_shared<Tensor>(leaf_); }

 private:
  Tensor leaf_;
};

Ref<Node> gradient_edge(const Tensor& tensor) {
  const TensorImpl* impl = tensor.impl().get();
  if (impl == nullptr || !impl->requires_grad) return {};
  if (impl->grad_fn) return impl->grad_fn;
  return Ref<Node>(impl->accumulator != nullptr ? impl->accumulator : new AccumulateGrad(tensor));
}

void count_consumers(Node* root) {
  std::vector<Node*> unvisited{root};
  while (!unvisited.empty()) {
    const Node* node = unvisited.back();
    unvisited.pop_back();
    for (const Ref<Node>& input : node->inputs) {
      if (input && input->pending++ == 0) unvisited.push_back(input.get());
    }
  }
}

void fit_to_input(Tensor& grad, const Node& input) {
  if (grad.shape() != input.output_shape) grad = empty("sum", input.output_shape, grad.dtype());
  if (grad.dtype() != input.output_dtype) grad = empty_like("to", grad, input.output_dtype);
}

void spend_on_reading(const Node& node) {
  Runtime& state = runtime();
  for (const Tensor& tensor : node.saved) {
    if (tensor) state.spend(state.traffic_of(tensor.bytes()), tensor.bytes());
  }
}

void hand_in(Tensor grad, Node& input) {
  Tensor& sum = input.incoming;
  if (!sum) {
    sum = std::move(grad);
    return;
  }
  if (!sum.has_data()) return;
  const Ref<TensorImpl>& impl = sum.impl();
  const bool is_sole_owner = impl.is_unique() && impl->storage.is_unique() && !impl->storage->has_python_object;
  const bool adds_in_place = is_sole_owner && !impl->is_view && impl->layout.is_dense();
  if (adds_in_place) spend_in_place(grad.bytes());
  Tensor total = adds_in_place ? sum : empty("add", Layout::elementwise(sum.layout(), grad.layout()), sum.dtype());
  if (Observer* observer = runtime().observer) observer->on_operator(total, {sum, grad}, {});
  sum = std::move(total);
}

// A view or an update in place has made no storage that could give its name.
const char* op_that_made(const Tensor& output, Inputs inputs) {
  const Storage* storage = output.impl()->storage.get();
  const auto shares_it = [&](const Tensor& input) { return input && input.impl()->storage.get() == storage; };
  return storage == nullptr || std::ranges::any_of(inputs, shares_it) ? "" : storage->op;
}

}  // namespace

// Without recursion, since a graph is as deep as the model is long.
void destroy(Node* node) {
  thread_local std::vector<Node*> doomed;
  thread_local bool destroying = false;
  doomed.push_back(node);
  if (destroying) return;
  const Scoped outermost(destroying, true);
  while (!doomed.empty()) {
    const Node* next = doomed.back();
    doomed.pop_back();
    delete next;
  }
}

void attach(Node* node, const Tensor& output, Inputs inputs, Inputs saved) {
  Runtime& state = runtime();
  node->sequence = state.next_sequence++;
  if (state.observer != nullptr) node->op = op_that_made(output, inputs);
  node->scope = state.scope;
  node->output_shape = output.shape();
  node->output_dtype = output.dtype();
  std::size_t index = 0;
  for (const Tensor& input : inputs) node->inputs[index++] = gradient_edge(input);
  index = 0;
  for (const Tensor& tensor : saved) {  // the output owns the node, so the node must not own the output
    node->saved[index++] = tensor.impl().get() == output.impl().get() ? tensor.detach() : tensor;
  }
  output.impl()->grad_fn = Ref(node);
  output.set_requires_grad();
  if (state.saved_tensor_hooks != nullptr) state.saved_tensor_hooks->pack(*node);
}

void mark_as_checkpoint(const Tensor& output) {
  if (Node* node = output.impl()->grad_fn.get()) {
    node->is_checkpoint = true;
    node->op = "checkpoint";
  }
}

void backward(const Tensor& output, const Tensor& grad) {
  Runtime& state = runtime();
  const Scoped no_grad(state.grad_enabled, false);
  const Scoped in_backward(state.in_backward, true);
  const Scoped scope(state.scope, state.scope);

  SavedTensorHooks* hooks = state.saved_tensor_hooks;

  const auto is_older = [](const Node* a, const Node* b) { return a->sequence < b->sequence; };
  std::vector<Node*> ready;  // oldest first; only a few at a time
  Node* root = output.impl()->grad_fn.get();
  count_consumers(root);
  root->incoming = grad;
  ready.push_back(root);

  while (!ready.empty()) {
    Node* node = ready.back();
    ready.pop_back();
    state.scope = node->scope;
    if (hooks != nullptr) hooks->before_node(*node);
    const bool is_packed = node->packed_by != nullptr;
    if (is_packed) std::exchange(node->packed_by, nullptr)->unpack(*node);
    if (state.observer != nullptr) state.observer->before_backward(*node);
    const double flops = state.work.flops();
    Gradients grads = node->apply(node->incoming);
    if (state.work.flops() == flops) spend_on_reading(*node);  // A product counts its own operands.
    // Recomputed tensors are freed before the gradients are cast, since the node never owns them
    // (torch/csrc/autograd/saved_variable.cpp, SavedVariable::unpack).
    if (is_packed) node->saved = {};
    for (std::size_t i = 0; i < kMaxInputs; ++i) {
      if (node->needs(i)) fit_to_input(grads[i], *node->inputs[i].get());
    }
    if (state.observer != nullptr) state.observer->after_backward(*node);
    if (hooks != nullptr) hooks->after_node();
    node->incoming = {};
    for (Tensor& tensor : node->saved) tensor.reset();
    for (std::size_t i = 0; i < kMaxInputs; ++i) {
      if (!node->needs(i)) continue;
      Node* input = node->inputs[i].get();
      hand_in(std::move(grads[i]), *input);
      // Only leaves can be of one age. The engine's heap gives back the first of two such that it got.
      if (--input->pending == 0) ready.insert(std::lower_bound(ready.begin(), ready.end(), input, is_older), input);
    }
  }
}

}  // namespace memplan
