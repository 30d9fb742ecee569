#pragma once

#include <functional>

#include "simulator/strategies/engine.hpp"
#include "simulator/strategies/optimizer.hpp"

namespace memplan {

// A module whose parameters are gathered together. Those of the units nested in it are not among them.
struct Unit {
  const Module* module = nullptr;
  Parameters parameters;
  std::vector<const Module*> further_modules;  // It is gathered for the first that runs, and done after the last.
  bool stays_gathered = false;                 // after the forward pass, whatever the config says
};

// Inner units come first, and the root last (torch/distributed/fsdp/wrap.py, _recursive_wrap). With `wraps_adapters`,
// each layer that trains is a unit of its own (PEFT's utils/other.py, fsdp_auto_wrap_policy).
std::vector<Unit> find_units(const TunedModel& model, const Fsdp& config, bool wraps_adapters);

// Returns an alias of the tensor, and runs `action` when that alias's gradient arrives.
Tensor on_gradient(const Tensor& tensor, std::function<void()> action);

// Like `on_gradient`, but several actions on one tensor run in the order in which they were added, as PyTorch's hooks
// do.
Tensor add_hook(const Tensor& tensor, std::function<void()> action);

// What both versions of FSDP share. A model's parameters hold no data: the engine has the shards and what is gathered.
class FsdpEngine : public Engine {
 public:
  bool stops_at_leaves() const override { return false; }
  void step() override;
  void save() override;
  void resume() override;

 protected:
  FsdpEngine(const TunedModel& model, const Job& job, const Fsdp& config, Count ranks, bool wraps_adapters);

  static constexpr std::size_t kNoUnit = -1;
  std::size_t unit_of(const Module& module) const;
  std::size_t root() const { return units_.size() - 1; }
  Place shard_place() const { return config_.offloads ? Place::pinned : Place::device; }
  // accelerate adds autocast to the model that it prepares. A reference model is wrapped without it.
  std::optional<DType> autocast() const { return model_.trainable().empty() ? std::nullopt : job_.half_precision; }
  void train(const Parameter& parameter, const Tensor& shard);
  void note_gradient(const Parameter& parameter) { has_gradient_[parameter.index()] = true; }
  void spend_on_collective(Bytes whole, bool is_prefetched, bool reduces = false) const;

  const TunedModel& model_;
  const Job& job_;
  const Fsdp& config_;
  Count ranks_;
  std::vector<Unit> units_;
  std::vector<Tensor> trained_;  // the shards that the optimizer steps
  Tensor host_copy_;             // of the model, until it is sharded
  Count largest_gather_ = 0;     // elements that a save brings together at once

 private:
  Optimizer optimizer_;
  std::vector<int> trained_for_;    // each shard's parameter
  std::vector<bool> has_gradient_;  // by parameter
  std::vector<std::size_t> unit_by_module_;
};

}  // namespace memplan
