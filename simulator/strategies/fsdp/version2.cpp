// FSDP 2 shards each parameter along its first dimension. A unit is gathered into one buffer and copied out of it, and
// that buffer lasts until the next is copied out. Its gradients are copied into another, which lasts until the next
// unit reduces its own. It needs no autocast: the gathered parameters are simply 16-bit.

#include <algorithm>

#include "simulator/operators/views.hpp"
#include "simulator/strategies/fsdp/units.hpp"
#include "simulator/strategies/fsdp/versions.hpp"
#include "simulator/strategies/plain_engine.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

struct ParameterGroup {
  enum class State { idle, forward, before_gradients, after_gradients };

  State state = State::idle;
  std::vector<Tensor> shards;
  Tensor arriving;  // the all-gather's buffer
  std::vector<Tensor> gathered;
  bool is_gathered = false;
  std::size_t modules_to_run = 0;  // of a unit that has several, in this forward pass
  Tensor sharded_gradients;
  std::vector<std::size_t> finished_as;
};

// Mirrors torch/distributed/fsdp/_fully_shard/, as accelerate's utils/fsdp_utils.py, fsdp2_prepare_model, sets it up.
// FSDPParamGroup is in _fsdp_param_group.py, and the `foreach_` functions are in _fsdp_collectives.py.
class Fsdp2 final : public FsdpEngine {
  using State = ParameterGroup::State;

 public:
  Fsdp2(const TunedModel& model, const Job& job, const Fsdp& config, Count ranks)
      : FsdpEngine(model, job, config, ranks, config.wraps_adapters && model.has_adapters()), groups_(units_.size()) {
    const Fsdp2Widens widens = job.half_precision ? runtime().behaviour.fsdp2_widens : Fsdp2Widens::nothing;
    const bool widens_all = widens == Fsdp2Widens::all_weights && model.all().front()->tensor.dtype() != DType::fp32;
    const bool comes_from_host = job.recipe.loads_on_host && !config.fills_from_rank0;
    if (widens == Fsdp2Widens::what_trains) widen_trainable();
    std::vector<Tensor> replaced;  // accelerate holds the state dict, and FSDP its first shards, until set-up ends
    for (const Parameter* parameter : model.all()) replaced.push_back(parameter->tensor.detach());
    std::vector<Tensor> filled(model.all().size());  // in the state dict's order
    for (const Parameter* parameter : model.all()) {
      if (config.fills_from_rank0) filled[parameter->index()] = make_shard(*parameter);
    }
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (comes_from_host) move_to_device(units_[unit]);
      for (const Parameter* parameter : units_[unit].parameters) {
        const Tensor shard = std::exchange(filled[parameter->index()], {});
        groups_[unit].shards.push_back(shard ? shard : make_shard(*parameter));
      }
      if (!comes_from_host) continue;
      if (unit == root()) replaced.push_back(model.all().back()->tensor.detach());  // A loop's variable still holds it.
      for (const Parameter* parameter : units_[unit].parameters) {
        if (runtime().behaviour.fsdp2_wraps_ends && is_embedding(*parameter)) {
          replaced.push_back(parameter->tensor.detach());
        }
        parameter->tensor.drop_data();
      }
    }
    // A tied head is in the state dict too, so it gets a shard of its own until it is tied again
    // (fsdp2_load_full_state_dict).
    const Parameter& head = *model.module().lm_head->own_parameters().front();
    if (config.fills_from_rank0 && head.owner != model.module().lm_head->id()) make_shard(head);
    last_filled_ = {};
    std::vector<std::pair<std::size_t, Tensor*>> shards(model.all().size());  // with their units
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      for (std::size_t i = 0; const Parameter* parameter : units_[unit].parameters) {
        shards[parameter->index()] = {unit, &groups_[unit].shards[i++]};
      }
    }
    std::vector<Tensor> of_unit;
    for (const Parameter* parameter : model.all()) {
      const std::size_t unit = shards[parameter->index()].first;
      Tensor& shard = *shards[parameter->index()].second;
      if (shard.dtype() != DType::fp32 && widens_all) {
        // `module.to` lets go of a unit's first shards once it has cast them all (_fully_shard.py, FSDPModule._apply).
        (unit != root() ? of_unit : replaced).push_back(shard);
        shard = buffer_for(*parameter, "to", Role::weights, shard.numel(), DType::fp32, shard_place());
      }
      if (parameter == units_[unit].parameters.back()) of_unit.clear();
      if (parameter->is_trainable()) train(*parameter, shard);
      parameter->tensor.set_data(without_data({}, job.half_precision.value_or(shard.dtype())));
    }
    host_copy_ = {};
  }

  ModelOutput forward(const Batch& batch) override {
    const Scoped hooks(runtime().module_hooks, this);
    enter(root(), {});
    const std::size_t earlier_heads = whole_heads_.size();
    ModelOutput output =
        run_under_autocast(model_, runtime().behaviour.fsdp2_autocasts ? autocast() : std::nullopt, batch);
    Tensor& result = output.loss ? output.loss : output.logits;
    leave(root(), result);
    // FSDPState._force_complete_incomplete_states: a fused loss never calls the head.
    for (std::size_t unit = 0; unit < root(); ++unit) {
      if (std::exchange(groups_[unit].modules_to_run, 0) > 0) leave(unit, result);
    }
    // The policy's `output_dtype` narrows logits that the head has widened (_fsdp_state.py, FSDPState._post_forward).
    const Scoped scope(runtime().scope, {model_.module().loss_scope->id(), Role::logits});
    if (output.logits && job_.half_precision) output.logits = to(output.logits, *job_.half_precision);
    last_arrived_ = {};
    if (!runtime().grad_enabled) whole_heads_.resize(earlier_heads);
    return output;
  }

  // What follows the backward pass itself is _fsdp_state.py, FSDPState._root_post_backward_final_callback.
  void backward(const Tensor& loss, bool ends_step) override {
    const Scoped hooks(runtime().module_hooks, this);
    reduces_ = ends_step || !runtime().behaviour.fsdp2_defers_reduction;
    memplan::backward(loss, empty_like("ones", loss));
    if (groups_[root()].state != State::after_gradients) finish_backward(root());
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (unit != root() && groups_[unit].state != State::after_gradients) finish_backward(unit);
      groups_[unit].state = State::idle;
      groups_[unit].arriving = {};
      groups_[unit].finished_as.clear();
    }
    finished_.clear();
    whole_heads_.clear();
    last_reduced_ = {};
  }

  void step() override {
    FsdpEngine::step();
    for (ParameterGroup& group : groups_) group.sharded_gradients = {};
  }

  Tensor before_forward(const Module& module, const Tensor& input) override {
    const std::size_t unit = unit_of(module);
    if (unit != kNoUnit && groups_[unit].modules_to_run > 0) return cast_input(input);
    if (unit != kNoUnit && !units_[unit].further_modules.empty()) {
      groups_[unit].modules_to_run = 1 + units_[unit].further_modules.size();
    }
    return enter(unit, input);
  }

  void after_forward(const Module& module, Tensor& output) override {
    const std::size_t unit = unit_of(module);
    if (unit == kNoUnit || groups_[unit].modules_to_run == 0 || --groups_[unit].modules_to_run == 0) {
      leave(unit, output);
    }
  }

  // A kernel that reads adapters unshards them, and leaves them so (Axolotl's kernels/lora.py, get_lora_parameters).
  void before_borrowing(const Module& module) override {
    if (&module == &model_.module()) return gather_head();
    for (const Module* inner : module.modules()) {
      const bool is_read = std::ranges::count(module.borrowed_parameters(), inner->id(), &Parameter::owner) > 0;
      if (is_read && unit_of(*inner) != kNoUnit) gather(unit_of(*inner));
    }
  }

 private:
  // A fused loss has to gather the head that it reads. `DTensor.full_tensor` gives a frozen one in the dtype of its
  // shards, and the loss keeps that for its backward pass (TRL's trainer/utils.py, add_fused_lm_head).
  void gather_head() {
    const std::size_t unit = unit_of(*model_.module().lm_head);
    if (unit == kNoUnit || groups_[unit].modules_to_run > 0) return;
    const Parameter& head = *model_.module().lm_head->own_parameters().front();
    if (head.is_trainable() || !fuses_head(job_.recipe.loss)) {
      groups_[unit].modules_to_run = 1;
      enter(unit, {});
      return;
    }
    const DType dtype = head.tensor.impl()->dtype = groups_[unit].shards.back().dtype();
    if (config_.offloads) transfer(groups_[unit].shards.back().bytes(), Place::pinned);
    whole_heads_.push_back(buffer_for(head, "all_gather", Role::gathered_weights, padded_numel(head), dtype));
    spend_on_collective(whole_heads_.back().bytes(), false);
  }

  // This cast comes before the sharding, wherever the weights are. A model with 4-bit weights is left as it is.
  void widen_trainable() {
    if (model_.module().spec().quantization.method == Quantization::Method::bnb4) return;
    Bytes on_host = 0;  // It is twice what these weights took before.
    for (const Parameter* parameter : model_.trainable()) {
      const Tensor& weight = parameter->tensor;
      if (weight.dtype() == DType::fp32) continue;
      if (weight.has_data()) {
        weight.set_data(buffer_for(*parameter, "to", Role::weights, parameter->numel(), DType::fp32));
      } else {
        weight.impl()->dtype = DType::fp32;
        on_host += parameter->bytes();
      }
    }
    if (config_.loads_on_host && runtime().behaviour.fsdp2_widens_on_first_rank) {
      runtime().recording.host_bytes_of_loader += on_host / 2;
    } else if (on_host > 0) {
      const Bytes before = host_copy_.bytes();
      host_copy_ = {};
      host_copy_ = buffer("weight", Role::weights, before + (config_.loads_on_host ? on_host : on_host / 2),
                          DType::int8, Place::host);
    }
  }

  // Variables of fsdp2_prepare_model hold the input's and the output's.
  bool is_embedding(const Parameter& parameter) const {
    return parameter.owner == model_.module().embed_tokens->id() || parameter.owner == model_.module().lm_head->id();
  }

  Tensor cast_input(const Tensor& input) const {
    return input && is_float(input.dtype()) && job_.half_precision ? to(input, *job_.half_precision) : input;
  }

  // `fully_shard` moves a whole unit to the device before it shards any of it.
  static void move_to_device(const Unit& unit) {
    for (const Parameter* parameter : unit.parameters) {
      parameter->tensor.set_data(
          buffer_for(*parameter, "weight", Role::weights, parameter->numel(), parameter->tensor.dtype()));
    }
  }

  Count padded_numel(const Parameter& parameter) const {
    const Count rows = parameter.tensor.size(0);
    return parameter.numel() / rows * round_up(rows, config_.group);
  }

  // Only CUDA's `_chunk_cat` writes the padding itself. The generic one pads copies (ATen's native/TensorShape.cpp,
  // _pad_chunk).
  void pad_gradients(const Unit& unit) const {
    if (runtime().device.platform == Platform::cuda) return;
    std::vector<Tensor> padded;
    for (const Parameter* parameter : unit.parameters) {
      if (!parameter->tensor.grad() || padded_numel(*parameter) == parameter->numel()) continue;
      padded.push_back(
          buffer_for(*parameter, "pad", Role::communication, padded_numel(*parameter), parameter->tensor.dtype()));
    }
  }

  // Mirrors _fsdp_param.py, FSDPParam._init_sharded_param.
  Tensor make_shard(const Parameter& parameter) {
    const DType dtype = parameter.tensor.dtype();
    const Count numel = padded_numel(parameter) / config_.group;
    const Count rows = parameter.tensor.size(0);
    const Count short_chunks = config_.fills_from_rank0 ? config_.group - rows / ceil_div(rows, config_.group) : 0;
    const Tensor whole = temporary_for(parameter, "weight", Role::weights,
                                       parameter.tensor.has_data() ? 0 : parameter.numel_of_one(), dtype);
    last_filled_ = config_.fills_from_rank0 && runtime().behaviour.fsdp2_fills_overlap ? whole : Tensor();
    // Rank 0 pads each short or empty chunk before it scatters (tensor/placement_types.py, Shard._shard_tensor).
    std::vector<Tensor> padded(short_chunks);
    for (Tensor& chunk : padded) {
      chunk = temporary_for(parameter, "pad", Role::weights, numel / parameter.copies(), dtype);
    }
    const Tensor shard = buffer_for(parameter, "shard", Role::weights, numel, dtype);
    padded.clear();
    largest_gather_ = std::max(largest_gather_, parameter.numel_of_one());
    return config_.offloads ? buffer_for(parameter, "shard", Role::weights, numel, dtype, Place::pinned) : shard;
  }

  // Mirrors FSDPParamGroup.unshard, which calls foreach_all_gather.
  void start_gather(std::size_t unit, bool is_ahead) {
    ParameterGroup& group = groups_[unit];
    if (group.arriving || group.is_gathered || group.shards.empty()) return;
    const Scoped stream(runtime().stream, Stream::gather);
    std::vector<Tensor> inputs;
    Bytes whole = 0;
    Bytes cast = 0;
    for (std::size_t i = 0; const Tensor& shard : group.shards) {
      const DType dtype = units_[unit].parameters[i++]->tensor.dtype();
      whole += shard.numel() * config_.group * size_of(dtype);
      if (!config_.offloads) {
        cast += dtype == shard.dtype() ? 0 : shard.numel() * size_of(dtype);
        continue;
      }
      transfer(shard.bytes(), Place::pinned);
      const Tensor copy = buffer("shard", Role::gathered_weights, shard.numel(), shard.dtype());
      inputs.push_back(dtype == shard.dtype() ? copy
                                              : buffer("cast shard", Role::gathered_weights, shard.numel(), dtype));
    }
    inputs.push_back(buffer("cast shard", Role::gathered_weights, cast, DType::int8));
    group.arriving = buffer("all_gather", Role::gathered_weights, config_.group > 1 ? whole : 0, DType::int8);
    spend_on_collective(whole, is_ahead);
  }

  // Mirrors FSDPParamGroup.wait_for_unshard, which calls foreach_all_gather_copy_out.
  void gather(std::size_t unit) {
    ParameterGroup& group = groups_[unit];
    const bool is_forward = group.state == State::forward;
    start_gather(unit, is_forward);  // there the host runs ahead of the device
    if (!group.arriving) return;
    for (const Parameter* parameter : units_[unit].parameters) {
      group.gathered.push_back(buffer_for(*parameter, "gathered", Role::gathered_weights, padded_numel(*parameter),
                                          parameter->tensor.dtype()));
    }
    group.is_gathered = true;
    if (is_forward) last_arrived_ = group.arriving;
    group.arriving = {};
  }

  // Mirrors FSDPParamGroup.reshard.
  static void release(ParameterGroup& group) {
    group.gathered.clear();
    group.is_gathered = false;
  }

  // Mirrors FSDPParamGroup.pre_forward.
  Tensor enter(std::size_t unit, const Tensor& input) {
    if (unit == kNoUnit) return input;
    ParameterGroup& group = groups_[unit];
    const Tensor cast = cast_input(input);
    const bool is_recomputed = group.state == State::before_gradients;
    if (!is_recomputed) group.state = State::forward;
    runtime().spend(&Work::module_hooks, 1);
    gather(unit);
    return is_recomputed ? cast : on_gradient(cast, [this, unit] { finish_backward(unit); });
  }

  // Mirrors FSDPParamGroup.post_forward.
  void leave(std::size_t unit, Tensor& output) {
    if (unit == kNoUnit || groups_[unit].state == State::before_gradients) return;
    ParameterGroup& group = groups_[unit];
    if (!runtime().in_backward) {
      const bool may_release =
          !units_[unit].stays_gathered && (unit != root() || runtime().behaviour.fsdp2_reshards_root);
      if (config_.reshards_after_forward && may_release) release(group);
      group.finished_as.push_back(finished_.size());
      finished_.push_back(unit);
    }
    if (runtime().in_backward) last_arrived_ = {};  // a recomputed unit is the root of its own pass
    group.state = State::idle;
    output = on_gradient(output, [this, unit] { start_backward(unit); });
  }

  // Mirrors FSDPParamGroup.pre_backward and FSDPParamGroup._backward_prefetch.
  void start_backward(std::size_t unit) {
    ParameterGroup& group = groups_[unit];
    if (std::exchange(group.state, State::before_gradients) == State::before_gradients) return;
    runtime().spend(&Work::module_hooks, 1);
    if (unit != root()) whole_heads_.clear();
    gather(unit);
    if (group.finished_as.empty()) return;
    const std::size_t index = group.finished_as.back();
    group.finished_as.pop_back();
    if (index > 0) start_gather(finished_[index - 1], true);
  }

  // Mirrors FSDPParamGroup.post_backward, which calls foreach_reduce.
  void finish_backward(std::size_t unit) {
    ParameterGroup& group = groups_[unit];
    group.state = State::after_gradients;
    release(group);
    if (!reduces_) return;
    last_reduced_ = {};
    Count numel = 0;
    DType dtype = DType::fp32;
    Tensor last_gradient;  // A loop's variable holds it until the function returns.
    for (const Parameter* parameter : units_[unit].parameters) {
      if (!parameter->tensor.grad()) continue;
      note_gradient(*parameter);
      if (config_.group > 1) last_gradient = parameter->tensor.grad();
      numel += padded_numel(*parameter);
      dtype = parameter->tensor.dtype();
    }
    if (numel == 0) return;
    last_reduced_ = buffer("reduce_scatter", Role::communication, numel, dtype);
    pad_gradients(units_[unit]);
    for (const Parameter* parameter : units_[unit].parameters) parameter->tensor.set_grad({});
    spend_on_collective(last_reduced_.bytes(), true, true);

    const Scoped stream(runtime().stream, Stream::reduce);
    Tensor shards = buffer("reduce_scatter", Role::gradients, numel / config_.group, dtype);
    if (const DType kept = trained_.front().dtype(); kept != dtype) {
      shards = buffer("to", Role::gradients, shards.numel(), kept);
    }
    transfer(shards.bytes(), shard_place());
    if (group.sharded_gradients) return;
    group.sharded_gradients =
        config_.offloads ? buffer("gradient", Role::gradients, shards.numel(), shards.dtype(), Place::pinned) : shards;
  }

  std::vector<ParameterGroup> groups_;  // by unit
  std::vector<std::size_t> finished_;   // the units, as forward left them
  std::vector<Tensor> whole_heads_;
  Tensor last_filled_;
  Tensor last_arrived_;
  Tensor last_reduced_;
  bool reduces_ = true;
  Holding holding_{[this](References& references) {
    for (const ParameterGroup& group : groups_) {
      references.add(Holder::fsdp_shards, group.shards);
      references.add(Holder::fsdp_gathered, group.arriving, group.gathered);
      references.add(Holder::fsdp_gradients, group.sharded_gradients);
    }
    references.add(Holder::fsdp_gathered, last_filled_, last_arrived_, whole_heads_);
    references.add(Holder::fsdp_buckets, last_reduced_);
  }};
};

}  // namespace

std::unique_ptr<Engine> make_fsdp2(const TunedModel& model, const Job& job, const Fsdp& config, Count ranks) {
  return std::make_unique<Fsdp2>(model, job, config, ranks);
}

}  // namespace memplan
