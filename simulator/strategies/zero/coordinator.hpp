#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "simulator/strategies/zero/shards.hpp"

namespace memplan {

// DeepSpeed's PartitionedParameterCoordinator. It gathers a module's parameters before its forward and its backward,
// and releases them afterwards. The first micro-step records the order of these calls. From then on it prefetches along
// that order, and keeps what is small or will be needed again soon. A call out of that order starts it afresh.
// That class is in runtime/zero/partitioned_param_coordinator.py, and the hooks that call it are those of
// parameter_offload.py, DeepSpeedZeRoOffload.
class Coordinator final : public Hooks {
 public:
  Coordinator(const TunedModel& model, const DeepSpeed& config, Shards& shards);

  void start_forward();
  void finish_backward();
  void release_all();
  const Parameters& persistent() const { return persistent_; }

  Tensor before_forward(const Module& module, const Tensor& input) override;
  void before_borrowing(const Module& module) override;
  void while_gathered(int parameter, const std::function<void()>& use) override;
  void after_forward(const Module& module, Tensor& output) override;

  std::function<void()> after_leaf_backward;

 private:
  enum class Trace { none, recording, complete };

  struct Use {
    Parameter* parameter;
    int step;
  };

  struct Decision {
    int step;
    ModuleId module;
    bool releases;
  };

  struct State {
    bool persists = false;
    int fetched_for = -1;  // the latest step
    bool was_borrowed = false;
    std::vector<ModuleId> users;
    std::vector<int> steps;           // that use it, in the recorded order
    std::vector<Decision> decisions;  // DeepSpeed caches them
  };

  struct OpenBackward {
    const Module* module;
    Parameters held;  // frozen ones that were gathered for a recomputation
  };

  State& state(const Parameter& parameter) { return states_[parameter.index()]; }
  const Parameters& needed_by(const Module& module);
  const Parameters& all_below(const Module& module);
  void settle_prefetches();
  void follow_trace(const Module& module);
  void start_backward(const Module& module);
  void finish_backward(const Module& module);
  void drop_use(const Module& module, const Parameters& parameters);
  void add_use(const Module& module, const Parameter& parameter);
  void fetch(const Module& module);
  void prefetch(const Module& module);
  void start_gather(const Parameters& parameters, Overlap overlap);
  void release(const Module& module);
  bool should_release(const Module& module, const Parameter& parameter);
  bool is_reused_soon(const Parameter& parameter);
  bool is_leaf_reused_soon(const Module& leaf);
  void release(const Parameter& parameter);

  const TunedModel& model_;
  const DeepSpeed& config_;
  Shards& shards_;
  Parameters persistent_;
  std::vector<State> states_;  // by parameter index

  std::vector<int> awaited_gradients_;  // by module
  bool tracks_backward_;
  std::vector<OpenBackward> open_backwards_;

  Trace trace_ = Trace::none;
  std::unordered_map<ModuleId, Parameters> with_borrowed_;
  std::unordered_map<ModuleId, Parameters> below_;
  std::vector<const Module*> calls_;  // by step
  std::vector<Use> order_;
  std::vector<Count> numel_before_{0};  // by step
  std::size_t next_use_ = 0;
  int step_ = 0;
  Count gathered_numel_ = 0;
  Count fetched_early_ = 0;  // elements of a bundle, past the last prefetch's budget
};

}  // namespace memplan
