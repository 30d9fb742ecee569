#include "simulator/models/module.hpp"

namespace memplan {
namespace {

std::string joined(const std::string& path, const std::string& name) {
  return path.empty() || name.empty() ? path + name : path + '.' + name;
}

void note_name(const std::string& name) {
  Recording& recording = runtime().recording;
  if (recording.keeps_origins || runtime().observer != nullptr) recording.module_names.push_back(name);
}

}  // namespace

Module::Module(DType dtype)
    : owned_tree_(std::make_unique<Tree>(Tree{.dtype = dtype})), tree_(*owned_tree_), id_(runtime().next_module++) {
  note_name(name_);
}

Module::Module(Module& parent, const std::string& name)
    : tree_(parent.tree_),
      id_(runtime().next_module++),
      name_(joined(parent.name_, name)),
      role_(parent.role_),
      copies_(parent.copies_) {
  parent.children_.push_back(this);
  note_name(name_);
}

Parameter& Module::add_parameter(const std::string& name, const Shape& shape) {
  const Tensor tensor = without_data(shape, tree_.dtype);
  tensor.impl()->parameter = static_cast<int>(tree_.parameters.size());
  tensor.impl()->copies = copies_;
  tensor.set_requires_grad();
  own_.push_back(&tree_.parameters.emplace_back(Parameter{joined(name_, name), id_, tensor}));
  return *own_.back();
}

void Module::copy_parameters() {
  original_ = make<Module>("original_module");
  original_->own_ = std::exchange(own_, {});
  for (Parameter* original : original_->own_) {
    if (original->owner == id_) original->owner = original_->id_;
    add_parameter("modules_to_save" + original->name.substr(original->name.rfind('.')), original->tensor.shape());
  }
}

const Tensor& Module::tensor(std::size_t index) const {
  static const Tensor kNone;
  return index < own_.size() ? in_use().own_[index]->tensor : kNone;
}

std::vector<Module*> Module::modules() const {
  std::vector<Module*> found;
  std::vector<Module*> unvisited{const_cast<Module*>(this)};
  while (!unvisited.empty()) {
    Module* module = found.emplace_back(unvisited.back());
    unvisited.pop_back();
    unvisited.insert(unvisited.end(), module->children_.rbegin(), module->children_.rend());
  }
  return found;
}

std::vector<Parameter*> Module::parameters() const {
  std::vector<Parameter*> found;
  for (const Module* module : modules()) {
    for (Parameter* parameter : module->own_) {
      if (parameter->owner == module->id_) found.push_back(parameter);
    }
  }
  return found;
}

}  // namespace memplan
