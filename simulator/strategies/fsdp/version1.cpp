// FSDP 1 keeps each unit as one flat parameter, of which a rank holds an equal slice. The unit is gathered for its
// forward and again for its backward pass, and its gradient is reduced once autograd has joined the parameters'. Until
// a step's last micro-batch the Trainer holds the reduction off, so whole gradients pile up.

#include <algorithm>

#include "simulator/strategies/ddp.hpp"
#include "simulator/strategies/fsdp/units.hpp"
#include "simulator/strategies/fsdp/versions.hpp"
#include "simulator/strategies/plain_engine.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/bundle.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

struct FlatParameter {
  Count numel = 0;  // with its padding
  DType compute_dtype = DType::fp32;
  bool trains = false;
  Tensor shard;
  Tensor loaded_shard;  // Once the shard is cast to fp32, the original parameters view this until they are gathered.
  Tensor offloaded_gradient;
  Tensor viewed_copy;  // an offloaded shard on the device, which lasts as long as the parameters are views of it
  Tensor saved_copy;   // the forward pass's, which autograd holds where nothing is sharded
  Tensor gathered;
  Tensor gradient;  // whole
  Tensor sharded_gradient;
  std::vector<Tensor> arrived;  // the parameters' gradients, until they are joined
  std::vector<Count> pieces;    // of the original parameters that train, in a shard on the device
  bool is_in_backward = false;
  bool awaits_backward = false;
  bool is_prefetched = false;
  bool has_early_views = false;
  bool keeps_whole_views = false;           // after its forward pass (FlatParamHandle._use_sharded_flat_param)
  bool awaits_forward = false;              // to be prefetched, in this pass
  std::optional<std::size_t> next_started;  // the unit that the first forward pass entered after this one
  std::size_t finished_as = 0;              // among the forward pass's units
};

// Mirrors torch/distributed/fsdp/. The functions named below are in _runtime_utils.py, and FlatParamHandle is in
// _flat_param.py.
class Fsdp1 final : public FsdpEngine {
 public:
  Fsdp1(const TunedModel& model, const Job& job, const Fsdp& config, Count ranks)
      : FsdpEngine(model, job, config, ranks, model.has_adapters()), flats_(units_.size()) {
    const Quantization& weights = model.module().spec().quantization;
    mixed_dtype_ = weights.packs() && model.has_adapters() ? weights.compute_dtype : job.half_precision;
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      flatten(units_[unit], flats_[unit]);
      show_dtype(unit, flats_[unit].shard.dtype());
    }
    host_copy_ = {};
    for (FlatParameter& flat : flats_) {
      if (flat.trains && job.half_precision && flat.shard.dtype() != DType::fp32) {
        if (config.keeps_original_parameters) flat.loaded_shard = flat.shard;
        flat.shard = buffer("to", Role::weights, flat.shard.numel(), DType::fp32, shard_place());
      }
      if (config.offloads) {
        flat.offloaded_gradient =
            buffer("gradient", Role::gradients, flat.shard.numel(), flat.shard.dtype(), Place::pinned);
      }
    }
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      const Tensor& shard = flats_[unit].shard;
      if (config.keeps_original_parameters) show_dtype(unit, shard.dtype());
      // The optimizer sees each original parameter's piece. This is the rank whose slice has the most that trains.
      Count left = shard.numel();
      for (const Parameter* parameter : units_[unit].parameters) {
        if (left == 0 || !parameter->is_trainable()) continue;
        const Count piece = config.keeps_original_parameters ? std::min(left, parameter->numel()) : left;
        train(*parameter, shard.alias(Shape{piece}));
        if (config.keeps_original_parameters && !config.offloads) flats_[unit].pieces.push_back(piece);
        left -= piece;
        // FlatParamHandle.prepare_gradient_for_optim hands over the offloaded gradient, used or not.
        if (config.offloads) note_gradient(*parameter);
      }
    }
  }

  ~Fsdp1() override {
    for (const Parameter* parameter : model_.all()) parameter->tensor.impl()->grad_fn = {};
  }

  void enter_no_sync() override { initialize_lazily(); }

  ModelOutput forward(const Batch& batch) override {
    initialize_lazily();
    const Scoped hooks(runtime().module_hooks, this);
    is_first_pass_ = !std::exchange(has_run_, true);
    for (FlatParameter& flat : flats_) {  // _root_pre_forward
      flat.awaits_forward = config_.prefetches_forward;
      flat.is_prefetched &= !config_.prefetches_forward;
    }
    drop_gradients();  // `zero_grad` reaches only the original parameters
    enter(root(), {});
    ModelOutput output = run_under_autocast(model_, autocast(), batch);
    leave(root(), output.loss ? output.loss : output.logits);
    return output;
  }

  // What follows the backward pass itself is _post_backward_final_callback.
  void backward(const Tensor& loss, bool ends_step) override {
    const Scoped hooks(runtime().module_hooks, this);
    ends_step_ = ends_step;
    memplan::backward(loss, empty_like("ones", loss));
    for (FlatParameter& flat : flats_) {
      // _catch_all_reshard takes a unit that views its shard for freed, so one that backward never reached stays whole.
      const bool views_whole =
          flat.is_in_backward || flat.is_prefetched || std::exchange(flat.keeps_whole_views, false);
      if (views_whole && frees_in_backward()) release(flat);
      if (config_.group > 1) flat.viewed_copy = {};
      flat.is_in_backward = flat.awaits_backward = flat.is_prefetched = false;
      if (config_.offloads) flat.sharded_gradient = flat.saved_copy = {};
    }
    finished_.clear();
    hooked_leaves_.clear();
  }

  void step() override {
    FsdpEngine::step();
    if (!config_.keeps_original_parameters) drop_gradients();
  }

  Tensor before_block(const Module& block, const Tensor& input) override {
    return wraps_checkpoint(block) ? enter(unit_of(block), input) : input;
  }
  Tensor before_forward(const Module& module, const Tensor& input) override {
    return wraps_checkpoint(module) ? input : enter(unit_of(module), input);
  }
  void after_block(const Module& block, Tensor& output) override {
    if (wraps_checkpoint(block)) leave(unit_of(block), output);
  }
  void after_forward(const Module& module, Tensor& output) override {
    if (!wraps_checkpoint(module)) leave(unit_of(module), output);
  }

  // A frozen unit inside a checkpoint hooks onto these leaves, and the hook holds them and their gradients until the
  // whole backward pass ends (_register_post_backward_reshard_only_hook).
  void after_recomputation(const Tensor& hidden, const Tensor& mask) override {
    if (!std::exchange(has_hooked_leaf_, false)) return;
    hooked_leaves_.push_back(hidden);
    if (mask && mask.requires_grad()) hooked_leaves_.push_back(mask);
  }

 private:
  // Mirrors _lazy_init, which begins with the root. FlatParamHandle.init_flat_param_attributes makes each buffer of a
  // unit, and empties it at once.
  void initialize_lazily() {
    if (std::exchange(is_initialized_, true) || config_.group == 1) return;
    for (std::size_t i = 0; i < flats_.size(); ++i) {
      const FlatParameter& flat = flats_[(root() + i) % flats_.size()];
      if (flat.compute_dtype != flat.shard.dtype()) {
        buffer("cast shard", Role::gathered_weights, flat.shard.numel(), flat.compute_dtype);
        buffer("full parameter", Role::gathered_weights, flat.numel, flat.compute_dtype);
      }
      buffer("full parameter", Role::gathered_weights, flat.numel, flat.shard.dtype());
    }
  }

  bool wraps_checkpoint(const Module& module) const {
    return unit_of(module) != kNoUnit && runtime().behaviour.layers_checkpoint_themselves &&
           dynamic_cast<const Block*>(&module) != nullptr;
  }

  void drop_gradients() {
    for (FlatParameter& flat : flats_) flat.sharded_gradient = {};
  }

  // PEFT looks at an adapter's dtype before the adapter is gathered. Without the original parameters it sees the last
  // views that were made: those of set-up in the first pass, and the gathered ones from then on.
  void show_dtype(std::size_t unit, DType dtype) const {
    if (unit == root() || !units_[unit].module->children().empty()) return;
    if (!config_.keeps_original_parameters && has_run_ && dtype != flats_[unit].compute_dtype) return;
    for (const Parameter* parameter : units_[unit].parameters) parameter->tensor.impl()->dtype = dtype;
  }

  // Mirrors _should_free_in_backward.
  bool frees_in_backward() const { return ends_step_ || config_.reshards_after_forward || config_.group == 1; }

  // Mirrors FlatParamHandle.flatten_tensors_into_flat_param, and then FlatParamHandle.shard.
  void flatten(const Unit& unit, FlatParameter& flat) {
    const DType dtype = unit.parameters.empty() ? DType::fp32 : unit.parameters.front()->tensor.dtype();
    flat.numel = round_up(numel_of(unit.parameters), config_.group);
    flat.compute_dtype = mixed_dtype_.value_or(dtype);
    flat.trains = std::ranges::any_of(unit.parameters, &Parameter::is_trainable);
    for (const Parameter* parameter : unit.parameters) {
      if (parameter->tensor.dtype() != dtype ||
          (parameter->is_trainable() != flat.trains && !config_.keeps_original_parameters)) {
        throw InputError("FSDP 1 cannot flatten " + parameter->name + " with " + unit.parameters.front()->name +
                         ", since they differ in dtype or in whether they train; train or freeze both, or use FSDP 2");
      }
      if (!parameter->tensor.has_data()) {
        parameter->tensor.set_data(buffer_for(*parameter, "weight", Role::weights, parameter->numel(), dtype));
      }
    }
    if (config_.broadcasts_weights) broadcast(unit.parameters, {}, unit.module == nullptr);
    const Tensor whole = buffer("flat weights", Role::weights, flat.numel, dtype);
    flat.shard = config_.group > 1 ? buffer("shard", Role::weights, flat.numel / config_.group, dtype) : whole;
    if (config_.offloads) flat.shard = buffer("shard", Role::weights, flat.shard.numel(), dtype, Place::pinned);
    for (const Parameter* parameter : unit.parameters) parameter->tensor.set_data(without_data({}, flat.compute_dtype));
    if (config_.offloads && config_.group == 1 && !config_.keeps_original_parameters) flat.viewed_copy = whole;
    largest_gather_ = std::max(largest_gather_, flat.numel);
  }

  // Mirrors _unshard, which calls FlatParamHandle.pre_unshard and FlatParamHandle.unshard.
  void gather(FlatParameter& flat, bool is_ahead) const {
    if (flat.gathered && (!config_.offloads || config_.group == 1)) return;
    const Scoped stream(runtime().stream, Stream::cast);
    const Scoped whole_bundle(runtime().scope.repeats, 1);
    const Count numel = flat.shard.numel();
    const bool casts = flat.compute_dtype != flat.shard.dtype();
    Tensor slice = buffer("cast shard", Role::gathered_weights, casts ? numel : 0, flat.compute_dtype);
    if (config_.offloads) {
      const Tensor copy = buffer("shard", Role::gathered_weights, numel, flat.shard.dtype());
      transfer(copy.bytes(), Place::pinned);
      if (!casts) slice = copy;
      flat.viewed_copy = !casts && (config_.keeps_original_parameters || config_.group == 1) ? copy : Tensor{};
    }
    if (flat.gathered) return;
    runtime().limit_events(Stream::gather, 1);  // the rate limiter (_limiter_utils.py, _FreeEventQueue)
    runtime().stream = Stream::gather;
    if (slice && config_.group > 1) slice.record_stream();
    flat.gathered =
        config_.group > 1 ? buffer("all_gather", Role::gathered_weights, flat.numel, flat.compute_dtype) : slice;
    flat.loaded_shard = {};
    spend_on_collective(flat.gathered.bytes(), is_ahead);
  }

  // Mirrors _reshard.
  void release(FlatParameter& flat) const {
    if (config_.group > 1) flat.viewed_copy = {};
    flat.is_prefetched = false;
    if (!flat.gathered) return;
    flat.gathered.record_stream();
    flat.gathered = {};
    runtime().record_event(Stream::gather);
  }

  // Mirrors _prefetch_handle.
  void prefetch(std::size_t unit) {
    FlatParameter& flat = flats_[unit];
    show_dtype(unit, flat.compute_dtype);
    if (!std::exchange(flat.is_prefetched, true)) gather(flat, true);
  }

  // Mirrors FlatParamHandle._use_unsharded_views. The parameters become views of the flat one, whose gradient autograd
  // joins after everything else in the unit.
  void make_views(std::size_t unit) {
    const Tensor leaf = without_data({1}, DType::fp32);
    leaf.set_requires_grad();
    const Tensor joint = without_data({1}, DType::fp32);
    on_backward(joint, {leaf}, {}, [this, unit](const Node&, const Tensor&) {
      reduce(unit);
      return Gradients{};
    });
    joint.impl()->grad_fn->inputs[0] = {};  // the leaf only put it on the tape
    for (const Parameter* parameter : units_[unit].parameters) {
      if (!parameter->is_trainable()) continue;
      const Tensor view = parameter->tensor.detach();
      on_backward(view, {joint}, {}, [this, unit, copies = parameter->copies()](const Node&, const Tensor& grad) {
        grad.set_role(Role::gradients);
        multiply_gradient(grad, copies);
        flats_[unit].arrived.push_back(grad);
        return Gradients{without_data({1}, DType::fp32)};
      });
      parameter->tensor.impl()->grad_fn = view.impl()->grad_fn;
    }
  }

  // Mirrors _pre_forward.
  Tensor enter(std::size_t unit, const Tensor& input) {
    if (unit == kNoUnit || flats_[unit].is_in_backward) return input;
    FlatParameter& flat = flats_[unit];
    runtime().spend(&Work::module_hooks, 1);
    show_dtype(unit, flat.compute_dtype);
    if (!flat.is_prefetched) gather(flat, !runtime().in_backward);  // the host runs ahead of the device
    if (!runtime().in_backward) note_start(unit);
    if (!std::exchange(flat.has_early_views, false) && flat.trains && runtime().grad_enabled) make_views(unit);
    if (flat.next_started && !runtime().in_backward) prefetch_for_forward(*flat.next_started);
    if (flat.trains || !runtime().grad_enabled) return input;
    has_hooked_leaf_ |= runtime().in_backward && input && input.requires_grad() && !input.impl()->grad_fn;
    return add_hook(input, [this, unit] { finish_backward(unit); });
  }

  // Mirrors _exec_order_utils.py, _ExecOrderData.record_pre_forward.
  void note_start(std::size_t unit) {
    flats_[unit].awaits_forward = false;
    if (!is_first_pass_ || unit == last_started_ || flats_[unit].next_started) return;
    if (last_started_ != kNoUnit) flats_[last_started_].next_started = unit;
    last_started_ = unit;
  }

  // The views are then older than the unit before, so autograd joins their gradients only after that unit's.
  void prefetch_for_forward(std::size_t unit) {
    if (!flats_[unit].awaits_forward || flats_[unit].is_prefetched) return;
    prefetch(unit);
    flats_[unit].has_early_views = flats_[unit].trains && runtime().grad_enabled;
    if (flats_[unit].has_early_views) make_views(unit);
  }

  // Mirrors _post_forward.
  void leave(std::size_t unit, Tensor& output) {
    if (unit == kNoUnit || flats_[unit].is_in_backward) return;
    FlatParameter& flat = flats_[unit];
    if (flat.finished_as == 0 || flat.finished_as >= finished_.size() || finished_[flat.finished_as] != unit) {
      flat.finished_as = finished_.size();
    }
    finished_.push_back(unit);
    if (config_.group == 1 || (unit != root() && config_.reshards_after_forward)) release(flat);
    // Even a unit that stays gathered views its shard again, unless it expects a backward pass that needs no gather.
    if (config_.group > 1 && (config_.reshards_after_forward || !runtime().grad_enabled)) flat.viewed_copy = {};
    flat.is_prefetched = false;
    show_dtype(unit, flat.shard.dtype());
    if (!runtime().grad_enabled) return;
    flat.keeps_whole_views = config_.keeps_original_parameters && !config_.reshards_after_forward;
    flat.awaits_backward = output.requires_grad();
    output = add_hook(output, [this, unit] { start_backward(unit); });
  }

  void prefetch_for_backward(const FlatParameter& flat, Fsdp::Prefetch when) {
    if (config_.backward_prefetch != when || flat.finished_as == 0) return;
    if (const std::size_t next = finished_[flat.finished_as - 1]; flats_[next].awaits_backward) prefetch(next);
  }

  // Mirrors _pre_backward_hook.
  void start_backward(std::size_t unit) {
    FlatParameter& flat = flats_[unit];
    flat.is_in_backward = true;
    if (config_.group == 1) flat.saved_copy = flat.viewed_copy;
    show_dtype(unit, flat.compute_dtype);
    runtime().spend(&Work::module_hooks, 1);
    if (std::exchange(flat.awaits_backward, false) && !flat.is_prefetched) gather(flat, false);
    prefetch_for_backward(flat, Fsdp::Prefetch::before_gradients);
  }

  // Mirrors _post_backward_reshard.
  void finish_backward(std::size_t unit) {
    FlatParameter& flat = flats_[unit];
    flat.is_in_backward = false;
    flat.saved_copy = {};
    if (config_.group > 1) flat.viewed_copy = {};
    show_dtype(unit, flat.shard.dtype());
    if (frees_in_backward()) release(flat);
    prefetch_for_backward(flat, Fsdp::Prefetch::after_gradients);
  }

  // Autograd joins the gradients, and then _post_backward_hook calls _reduce_grad.
  void reduce(std::size_t unit) {
    const Scoped whole_bundle(runtime().scope.repeats, 1);
    FlatParameter& flat = flats_[unit];
    const bool is_first_gradient = !flat.gradient;
    Tensor joined;  // Autograd holds it until the hook returns.
    {
      Count missing = numel_of(units_[unit].parameters);
      for (const Tensor& gradient : flat.arrived) missing -= gradient.numel_of_copies();
      const Tensor zeros = buffer("zeros", Role::gradients, missing, flat.compute_dtype);
      joined = buffer("cat", Role::gradients, flat.numel, flat.compute_dtype);
      flat.arrived.clear();
      if (!flat.gradient) flat.gradient = joined;
      for (const Parameter* parameter : units_[unit].parameters) note_gradient(*parameter);
    }
    finish_backward(unit);
    if (!ends_step_) {
      // FlatParamHandle._use_unsharded_grad_views gives each piece a gradient of its own size, and then replaces it.
      if (!is_first_gradient || !frees_in_backward() || config_.group == 1) return;
      for (const Count piece : flat.pieces) buffer("empty_like", Role::gradients, piece, flat.shard.dtype());
      return;
    }
    const Scoped stream(runtime().stream, Stream::reduce);
    const Tensor whole = std::exchange(flat.gradient, {});
    whole.record_stream();
    spend_on_collective(whole.bytes(), true, true);
    const Tensor slice =
        config_.group > 1 ? buffer("reduce_scatter", Role::gradients, flat.shard.numel(), whole.dtype()) : whole;
    flat.sharded_gradient =
        slice.dtype() == flat.shard.dtype() ? slice : buffer("to", Role::gradients, slice.numel(), flat.shard.dtype());
    transfer(flat.sharded_gradient.bytes(), shard_place());
  }

  std::vector<FlatParameter> flats_;  // by unit
  std::optional<DType> mixed_dtype_;
  std::size_t last_started_ = kNoUnit;
  std::vector<std::size_t> finished_;
  std::vector<Tensor> hooked_leaves_;
  bool has_hooked_leaf_ = false;
  bool is_initialized_ = false;
  bool has_run_ = false;
  bool is_first_pass_ = true;
  bool ends_step_ = false;
  Holding holding_{[this](References& references) {
    references.add(Holder::checkpoints, hooked_leaves_);
    for (const FlatParameter& flat : flats_) {
      references.add(Holder::fsdp_shards, flat.shard, flat.loaded_shard);
      references.add(Holder::fsdp_gathered, flat.gathered, flat.viewed_copy, flat.saved_copy);
      references.add(Holder::fsdp_gradients, flat.arrived, flat.gradient, flat.sharded_gradient);
    }
  }};
};

}  // namespace

std::unique_ptr<Engine> make_fsdp1(const TunedModel& model, const Job& job, const Fsdp& config, Count ranks) {
  return std::make_unique<Fsdp1>(model, job, config, ranks);
}

}  // namespace memplan
