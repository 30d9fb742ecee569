#include "simulator/strategies/fsdp/units.hpp"

#include <algorithm>
#include <iterator>

#include "simulator/models/experts.hpp"
#include "simulator/strategies/saving.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

struct Actions final : Node {
  Gradients apply(const Tensor& grad) override {
    for (const std::function<void()>& action : actions) action();
    return {grad};
  }

  std::vector<std::function<void()>> actions;
};

// Returns the parameters that are left for a unit further out.
Parameters wrap(const Module& module, const Fsdp& config, bool wraps_adapters, std::vector<Unit>& units) {
  Parameters own = module.own_parameters();
  std::erase_if(own, [&](const Parameter* parameter) { return parameter->owner != module.id(); });
  const bool is_adapter = wraps_adapters && !own.empty() && own.front()->is_trainable();
  for (const Module* child : module.children()) {
    std::ranges::copy(wrap(*child, config, wraps_adapters, units), std::back_inserter(own));
  }
  const bool by_size = config.wrapping == Fsdp::Wrapping::by_size && !wraps_adapters;
  const bool by_class = config.wrapping == Fsdp::Wrapping::by_layer || wraps_adapters;
  const bool is_named = (config.wraps_layers && dynamic_cast<const Block*>(&module) != nullptr) ||
                        (config.wraps_experts && dynamic_cast<const SparseMoe*>(&module) != nullptr);
  const bool is_unit =
      by_size ? numel_of(own) / module.copies() >= config.fewest_wrapped : is_adapter || (by_class && is_named);
  if (!is_unit || module.name().empty()) return own;
  units.push_back({&module, own});
  return {};
}

// accelerate's utils/fsdp_utils.py, fsdp2_prepare_model. It finds the final norm only directly below the base model,
// and so not under PEFT or beside a vision tower.
void wrap_ends(const TunedModel& tuned, Parameters& rest, std::vector<Unit>& units) {
  const auto wrap_together = [&](const std::vector<const Module*>& modules, bool stays_gathered) {
    Unit unit{modules.front(), {}, {modules.begin() + 1, modules.end()}, stays_gathered};
    for (const Module* module : modules) {
      for (Parameter* parameter : module->parameters()) {
        if (std::erase(rest, parameter) > 0) unit.parameters.push_back(parameter);
      }
    }
    units.push_back(unit);
  };
  const CausalLm& model = tuned.module();
  std::vector<const Module*> tail;
  if (!tuned.has_adapters() && !model.spec().vision) tail.push_back(&model.final_norm());
  if (model.spec().head.ties_embeddings) {
    tail.push_back(model.embed_tokens);
  } else {
    wrap_together({model.embed_tokens}, false);
  }
  tail.push_back(model.lm_head);
  wrap_together(tail, true);
}

}  // namespace

std::vector<Unit> find_units(const TunedModel& model, const Fsdp& config, bool wraps_adapters) {
  std::vector<Unit> units;
  Parameters rest = wrap(model.module(), config, wraps_adapters, units);
  const bool wraps_ends = config.version == 2 && runtime().behaviour.fsdp2_wraps_ends;
  if (wraps_ends) wrap_ends(model, rest, units);
  units.push_back({.parameters = rest, .stays_gathered = wraps_ends});
  return units;
}

Tensor on_gradient(const Tensor& tensor, std::function<void()> action) {
  if (!needs_grad({tensor})) return tensor;
  Tensor same = tensor.detach();
  auto* node = new Actions;
  node->actions.push_back(std::move(action));
  attach(node, same, {tensor}, {});
  return same;
}

Tensor add_hook(const Tensor& tensor, std::function<void()> action) {
  auto* node = needs_grad({tensor}) ? dynamic_cast<Actions*>(tensor.impl()->grad_fn.get()) : nullptr;
  if (node == nullptr) return on_gradient(tensor, std::move(action));
  node->actions.push_back(std::move(action));
  return tensor;
}

FsdpEngine::FsdpEngine(const TunedModel& model, const Job& job, const Fsdp& config, Count ranks, bool wraps_adapters)
    : model_(model),
      job_(job),
      config_(config),
      ranks_(ranks),
      units_(find_units(model, config, wraps_adapters)),
      optimizer_(model, job),
      has_gradient_(model.all().size()),
      unit_by_module_(runtime().next_module, kNoUnit) {
  for (std::size_t unit = 0; unit < root(); ++unit) {
    unit_by_module_[units_[unit].module->id()] = unit;
    for (const Module* module : units_[unit].further_modules) unit_by_module_[module->id()] = unit;
  }
  if (!(config.loads_on_host || job.recipe.loads_on_host) ||
      (model.module().spec().quantization.packs() && !runtime().behaviour.fsdp_unloads_quantized)) {
    model.load();
    return;
  }
  // Where FSDP is told to load on the host, only a node's first rank reads the weights. The others' pages stay
  // untouched until they are cast.
  model.load_on_host();
  const Bytes widened = job.recipe.widens_trainable ? bytes_of(model.trainable()) : 0;
  const Bytes on_each_rank = config.loads_on_host ? widened : bytes_of(model.all());
  host_copy_ = buffer("weight", Role::weights, on_each_rank, DType::int8, Place::host);
  runtime().recording.host_bytes_of_loader += bytes_of(model.all()) - on_each_rank;
}

std::size_t FsdpEngine::unit_of(const Module& module) const { return unit_by_module_[module.id()]; }

void FsdpEngine::spend_on_collective(Bytes whole, bool is_prefetched, bool reduces) const {
  const Overlap overlap = is_prefetched ? Overlap::with_compute : Overlap::none;
  if (config_.group > 1) exchange(whole, overlap);
  if (reduces && config_.group < ranks_) all_reduce(whole / config_.group, overlap);
}

// The optimizer goes through them in the model's order, and not unit by unit.
void FsdpEngine::train(const Parameter& parameter, const Tensor& shard) {
  const auto place = std::ranges::upper_bound(trained_for_, parameter.index());
  trained_.insert(trained_.begin() + (place - trained_for_.begin()), shard);
  trained_for_.insert(place, parameter.index());
}

void FsdpEngine::step() {
  // FSDP 1's shards are all vectors, which LoRA+ puts in one group (train/trainer_utils.py,
  // _create_loraplus_optimizer).
  for (const Parameters& group :
       config_.version == 2 ? model_.optimizer_groups() : std::vector(1, model_.trainable())) {
    std::vector<bool> is_member(has_gradient_.size());
    for (const Parameter* parameter : group) is_member[parameter->index()] = true;
    std::vector<Tensor> stepped;
    for (std::size_t i = 0; i < trained_.size(); ++i) {
      if (is_member[trained_for_[i]] && has_gradient_[trained_for_[i]]) stepped.push_back(trained_[i]);
    }
    optimizer_.step(stepped);
  }
}

// A whole state dict comes to rank 0's host a unit at a time, and then the optimizer's state does.
// accelerate's utils/fsdp_utils.py, save_fsdp_model and save_fsdp_optimizer.
void FsdpEngine::save() {
  const Bytes element = trained_.empty() ? 0 : size_of(trained_.front().dtype());
  const Bytes state = job_.saves_optimizer ? 2 * element * numel_of(model_.trainable()) : 0;
  if (!config_.saves_whole) return pass_through_host("save", std::max(state, bytes_of(model_.saved())) / config_.group);
  buffer("gathered for saving", Role::gathered_weights, config_.group > 1 ? largest_gather_ * element : 0, DType::int8);
  runtime().recording.host_bytes_of_saver = std::max(state, bytes_of(model_.all()));
}

// Mirrors accelerate's utils/fsdp_utils.py, load_fsdp_optimizer.
void FsdpEngine::resume() {
  const Bytes state = 2 * size_of(DType::fp32) * numel_of(model_.trainable());
  pass_through_host("resume", config_.saves_whole ? state : state / config_.group);
  optimizer_.step(trained_);
}

}  // namespace memplan
