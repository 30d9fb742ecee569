#include "simulator/strategies/zero/coordinator.hpp"

#include <algorithm>

#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// Returns an alias of the tensor, and runs `action` when that alias's gradient arrives.
template <typename Action>
Tensor watched(const Tensor& tensor, Action action) {
  if (!needs_grad({tensor})) return tensor;
  Tensor same = tensor.detach();
  on_backward(same, {tensor}, {}, [action](const Node&, const Tensor& grad) {
    action();
    return Gradients{grad};
  });
  return same;
}

}  // namespace

// DeepSpeedZeRoOffload.mark_persistent_parameters picks the small parameters that stay gathered.
Coordinator::Coordinator(const TunedModel& model, const DeepSpeed& config, Shards& shards)
    : model_(model),
      config_(config),
      shards_(shards),
      states_(model.all().size()),
      awaited_gradients_(runtime().next_module),
      tracks_backward_(runtime().behaviour.holds_recomputed_frozen_weights) {
  Count total = 0;
  for (Parameter* parameter : model.all()) {
    const Count numel = parameter->numel();
    if (parameter->numel_of_one() > config.persistence_threshold ||
        total + numel > config.model_persistence_threshold) {
      continue;
    }
    state(*parameter).persists = true;
    persistent_.push_back(parameter);
    total += numel;
  }
}

const Parameters& Coordinator::all_below(const Module& module) {
  const auto [entry, is_new] = below_.try_emplace(module.id());
  if (is_new) entry->second = module.parameters();
  return entry->second;
}

const Parameters& Coordinator::needed_by(const Module& module) {
  if (module.is_leaf) return all_below(module);
  if (module.own_parameters().empty()) return module.borrowed_parameters();
  if (module.borrowed_parameters().empty()) return module.own_parameters();
  const auto [entry, is_new] = with_borrowed_.try_emplace(module.id(), module.own_parameters());
  if (is_new) std::ranges::copy(module.borrowed_parameters(), std::back_inserter(entry->second));
  return entry->second;
}

void Coordinator::settle_prefetches() {
  for (State& known : states_) known.fetched_for = -1;
  shards_.wait_for_all(model_.all(), [this](const Parameter& parameter) { release(parameter); });
}

// Mirrors PartitionedParameterCoordinator.reset_step.
void Coordinator::start_forward() {
  settle_prefetches();
  trace_ = trace_ == Trace::none ? Trace::recording : Trace::complete;
  next_use_ = 0;
  fetched_early_ = 0;
  step_ = 0;
  gathered_numel_ = 0;  // though some may still be gathered
}

// Mirrors PartitionedParameterCoordinator.release_and_reset_all.
void Coordinator::release_all() {
  for (const Parameter* parameter : model_.all()) {
    if (shards_.is_awaited(*parameter)) shards_.wait(*parameter);
    state(*parameter).users.clear();
    release(*parameter);
  }
}

// A module whose input needs no gradient never hears that its backward is over, so its parameters stay. Nor does one
// that has run again since without gradients, as it does for a reference pass.
// DeepSpeedZeRoOffload.pre_sub_module_forward_function, and the hook that waits for the input's gradient.
Tensor Coordinator::before_forward(const Module& module, const Tensor& input) {
  if (trace_ != Trace::complete && !module.borrows_late) before_borrowing(module);
  fetch(module);
  const Parameters& needed = needed_by(module);
  for (Parameter* parameter : needed) {
    if (open_backwards_.empty() || parameter->is_trainable()) continue;
    open_backwards_.back().held.push_back(parameter);
    add_use(*open_backwards_.back().module, *parameter);
  }
  if (needed.empty() && !tracks_backward_) return input;
  awaited_gradients_[module.id()] = input && input.requires_grad() ? 1 : 0;
  return watched(input, [this, &module] {
    const bool is_over = --awaited_gradients_[module.id()] == 0;
    if (module.is_leaf && (is_over || !runtime().behaviour.stage3_counts_leaf_inputs)) after_leaf_backward();
    if (is_over) finish_backward(module);
  });
}

// Mirrors DeepSpeedZeRoOffload.post_sub_module_forward_function.
void Coordinator::after_forward(const Module& module, Tensor& output) {
  release(module);
  const Module& hooked = module.backward_stand_in != nullptr ? *module.backward_stand_in : module;
  output = watched(output, [this, &hooked] { start_backward(hooked); });
}

// Mirrors DeepSpeedZeRoOffload.pre_sub_module_backward_function.
void Coordinator::start_backward(const Module& module) {
  if (tracks_backward_) open_backwards_.push_back({&module});
  fetch(module);
}

// Mirrors DeepSpeedZeRoOffload.post_sub_module_backward_function.
void Coordinator::finish_backward(const Module& module) {
  if (const auto open = std::ranges::find(open_backwards_, &module, &OpenBackward::module);
      open != open_backwards_.end()) {
    drop_use(module, open->held);
    open_backwards_.erase(open);
  }
  release(module);
}

// Mirrors PartitionedParameterCoordinator.release_backward_leftovers, in the releases that have it.
void Coordinator::finish_backward() {
  for (; !open_backwards_.empty(); open_backwards_.pop_back()) {
    const OpenBackward& open = open_backwards_.back();
    drop_use(*open.module, needed_by(*open.module));
    drop_use(*open.module, open.held);
  }
}

void Coordinator::add_use(const Module& module, const Parameter& parameter) {
  std::vector<ModuleId>& users = state(parameter).users;
  if (std::ranges::find(users, module.id()) == users.end()) users.push_back(module.id());
}

void Coordinator::drop_use(const Module& module, const Parameters& parameters) {
  for (const Parameter* parameter : parameters) {
    std::erase(state(*parameter).users, module.id());
    if (!state(*parameter).persists) release(*parameter);
  }
}

// Mirrors PartitionedParameterCoordinator.trace_prologue, record_module and record_parameters.
void Coordinator::follow_trace(const Module& module) {
  if (trace_ == Trace::recording) {
    calls_.push_back(&module);
    Parameters in_order = needed_by(module);
    std::ranges::sort(in_order, {}, &Parameter::index);
    for (Parameter* parameter : in_order) {
      order_.push_back({parameter, step_});
      state(*parameter).steps.push_back(step_);
    }
    numel_before_.push_back(numel_before_.back() + (module.is_leaf ? 0 : numel_of(needed_by(module))));
  } else if (trace_ == Trace::complete && (step_ >= std::ssize(calls_) || calls_[step_] != &module)) {
    trace_ = Trace::none;
    calls_.clear();
    order_.clear();
    numel_before_ = {0};
    for (State& known : states_) {
      known.steps.clear();
      if (runtime().behaviour.stage3_forgets_decisions) known.decisions.clear();
    }
    settle_prefetches();
  }
}

// DeepSpeed learns that a module borrows a parameter only when it is read, and then gathers it on the spot
// (parameter_offload.py, ZeROOrderedDict.__getitem__).
void Coordinator::before_borrowing(const Module& module) {
  for (Parameter* parameter : module.borrowed_parameters()) {
    if (std::exchange(state(*parameter).was_borrowed, true) ||
        shards_.status(*parameter) != Shards::Status::partitioned) {
      continue;
    }
    gathered_numel_ += parameter->numel();
    shards_.gather({parameter});
  }
}

// Mirrors partition_parameters.py, GatheredParameters, of which the coordinator knows nothing.
void Coordinator::while_gathered(int parameter, const std::function<void()>& use) {
  Parameter& wanted = model_.module().parameter(parameter);
  if (shards_.status(wanted) != Shards::Status::partitioned) return use();
  shards_.gather({&wanted});
  use();
  shards_.partition(wanted);
}

// Mirrors PartitionedParameterCoordinator.fetch_sub_module, whose second half is `prefetch` below.
void Coordinator::fetch(const Module& module) {
  follow_trace(module);
  const bool is_unannounced = module.borrows_late && !state(*module.borrowed_parameters().front()).was_borrowed;
  const Parameters& needed = is_unannounced ? module.own_parameters() : needed_by(module);
  runtime().spend(&Work::module_hooks, 1);
  start_gather(needed, Overlap::none);
  for (const Parameter* parameter : needed) {
    runtime().spend(&Work::parameter_hooks, parameter->copies());
    add_use(module, *parameter);
  }
  shards_.wait(needed);
  if (trace_ == Trace::complete) prefetch(module);
  ++step_;
}

void Coordinator::prefetch(const Module& module) {
  for (const Parameter* parameter : needed_by(module)) {
    if (state(*parameter).fetched_for >= step_ || next_use_ == order_.size()) continue;
    state(*parameter).fetched_for = step_;
    ++next_use_;
  }
  const Count budget = std::min(config_.max_live - gathered_numel_, config_.prefetch_bucket);
  Parameters ahead;
  Count numel = fetched_early_;
  for (; next_use_ < order_.size() && numel < budget; ++next_use_) {
    const auto [parameter, step] = order_[next_use_];
    state(*parameter).fetched_for = std::max(state(*parameter).fetched_for, step);
    if (shards_.status(*parameter) != Shards::Status::partitioned || std::ranges::count(ahead, parameter) > 0) continue;
    ahead.push_back(parameter);
    numel += parameter->numel();
  }
  // DeepSpeed would have stopped within a bundle, and fetched the rest of it at the next calls.
  const bool is_in_bundle = ahead.empty() ? fetched_early_ > 0 : ahead.back()->copies() > 1;
  fetched_early_ = is_in_bundle && !module.is_leaf ? std::max<Count>(numel - std::max<Count>(budget, 0), 0) : 0;
  start_gather(ahead, Overlap::with_compute);
}

void Coordinator::start_gather(const Parameters& parameters, Overlap overlap) {
  Parameters missing;
  std::ranges::copy_if(parameters, std::back_inserter(missing),
                       [&](const Parameter* p) { return shards_.status(*p) == Shards::Status::partitioned; });
  if (missing.empty()) return;
  std::ranges::sort(missing, {}, &Parameter::index);
  gathered_numel_ += numel_of(missing);
  shards_.start_gather(missing, overlap);
}

// Mirrors PartitionedParameterCoordinator.release_sub_module.
void Coordinator::release(const Module& module) {
  for (const Parameter* parameter : needed_by(module)) {
    std::erase(state(*parameter).users, module.id());
    if (trace_ != Trace::complete || should_release(module, *parameter)) release(*parameter);
  }
}

// Mirrors PartitionedParameterCoordinator.__params_to_release.
bool Coordinator::should_release(const Module& module, const Parameter& parameter) {
  State& known = state(parameter);
  for (const Decision& cached : known.decisions) {
    if (cached.step == step_ && cached.module == module.id()) return cached.releases;
  }
  const bool releases = !known.persists && known.fetched_for <= step_ &&
                        !(module.is_leaf ? is_leaf_reused_soon(module) : is_reused_soon(parameter));
  known.decisions.push_back({step_, module.id(), releases});
  return releases;
}

bool Coordinator::is_reused_soon(const Parameter& parameter) {
  const std::vector<int>& steps = state(parameter).steps;
  const auto next = std::ranges::lower_bound(steps, step_);
  return next != steps.end() && numel_before_[*next] - numel_before_[step_] < config_.max_reuse_distance;
}

// For a leaf, DeepSpeed takes every later module with all that is below it.
bool Coordinator::is_leaf_reused_soon(const Module& leaf) {
  Count distance = 0;
  for (std::size_t step = step_; step < calls_.size() && distance < config_.max_reuse_distance; ++step) {
    const Module& later = *calls_[step];
    if (&later == &leaf || later.name().empty() || leaf.name().starts_with(later.name() + '.')) return true;
    distance += numel_of(later.wrapped != nullptr ? later.wrapped->own_parameters() : all_below(later));
  }
  return false;
}

void Coordinator::release(const Parameter& parameter) {
  if (shards_.status(parameter) != Shards::Status::gathered || !state(parameter).users.empty()) return;
  shards_.partition(parameter);
  gathered_numel_ -= parameter.numel();
}

}  // namespace memplan
