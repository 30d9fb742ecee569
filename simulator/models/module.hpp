#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "simulator/tensors/runtime.hpp"

namespace memplan {

struct Parameter {
  std::string name;
  ModuleId owner = kNoModule;
  Tensor tensor;  // has no data until a strategy loads it

  int index() const { return tensor.impl()->parameter; }
  // In a bundle of experts, the tensor has the shape of one copy and the data of all.
  Count copies() const { return tensor.copies(); }
  Count numel() const { return tensor.numel_of_copies(); }
  Count numel_of_one() const { return tensor.numel(); }
  Bytes bytes() const { return numel() * size_of(tensor.dtype()); }
  bool is_trainable() const { return tensor.requires_grad(); }
};

// A node of the model's tree, named as in transformers.
class Module {
 public:
  explicit Module(DType dtype);                     // the root
  Module(Module& parent, const std::string& name);  // Without a name, it only groups some of its parent's children.
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  ModuleId id() const { return id_; }
  const std::string& name() const { return name_; }
  void set_role(Role role) { role_ = role; }  // of the tensors that it makes

  // How many like modules this one stands for. A child takes the number that its parent has as it is made.
  Count copies() const { return copies_; }
  void set_copies(Count copies) { copies_ = static_cast<std::uint8_t>(copies); }

  // A child that this module owns. The order in which children are made is that of their parameters.
  template <typename Child, typename... Arguments>
  Child* make(Arguments&&... arguments) {
    return static_cast<Child*>(
        owned_.emplace_back(std::make_unique<Child>(*this, std::forward<Arguments>(arguments)...)).get());
  }

  Parameter& add_parameter(const std::string& name, const Shape& shape);
  void share_parameter(Parameter& parameter) { own_.push_back(&parameter); }
  void borrow_parameter(Parameter& parameter) {
    borrowed_.push_back(&parameter);
  }  // reads it without calling its module
  // PEFT's `modules_to_save`: the module goes on with copies of its parameters, except while adapters are off.
  void copy_parameters();

  const std::vector<Module*>& children() const { return children_; }
  const std::vector<Parameter*>& own_parameters() const { return own_; }
  const std::vector<Parameter*>& borrowed_parameters() const { return borrowed_; }
  Parameter& parameter(int index) const { return tree_.parameters[index]; }
  std::vector<Parameter*> parameters() const;  // in the order of `named_parameters()`, each once
  std::vector<Module*> modules() const;        // this one and all below it, parents first

  template <typename Kind>
  std::vector<Kind*> all() const {
    std::vector<Kind*> found;
    for (Module* module : modules()) {
      if (auto* match = dynamic_cast<Kind*>(module)) found.push_back(match);
    }
    return found;
  }

  // `module(input)`: runs `forward(input)` between the hooks. An empty input stands for keyword arguments.
  template <typename Forward>
  Tensor call(const Tensor& input, Forward forward) const {
    Runtime& state = runtime();
    const Scoped scope(state.scope, {id_, role_, copies_});
    Hooks* hooks = state.module_hooks;
    if (hooks == nullptr) return forward(input);
    const Scoped inner_hooks(state.module_hooks, is_leaf && hooks->stops_at_leaves() ? nullptr : hooks);
    Tensor output = forward(hooks->before_forward(in_use(), input));
    hooks->after_forward(in_use(), output);
    return output;
  }

  bool borrows_late = false;                  // after its children have run, and says so to the hooks
  const Module* backward_stand_in = nullptr;  // ZeRO-3 takes it for this module as its backward pass begins.
  const Module* wrapped = nullptr;            // In PyTorch that layer is below this module.
  bool is_leaf = false;                       // to ZeRO-3, which gathers it whole and hooks nothing inside it

 protected:
  // Its own parameters in order; empty past the last.
  const Tensor& tensor(std::size_t index) const;
  const Tensor& weight() const { return tensor(0); }
  const Tensor& bias() const { return tensor(1); }

 private:
  struct Tree {
    DType dtype;
    std::deque<Parameter> parameters;  // in the order of creation
  };

  const Module& in_use() const { return original_ != nullptr && runtime().adapters_are_off ? *original_ : *this; }

  std::unique_ptr<Tree> owned_tree_;
  Tree& tree_;
  ModuleId id_;
  std::string name_;
  Role role_ = Role::activations;
  std::uint8_t copies_ = 1;
  std::vector<Module*> children_;
  std::vector<std::unique_ptr<Module>> owned_;
  std::vector<Parameter*> own_;
  std::vector<Parameter*> borrowed_;
  Module* original_ = nullptr;
};

}  // namespace memplan
