#include "simulator/strategies/tuned_model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <unordered_map>

#include "simulator/losses/head.hpp"
#include "simulator/models/experts.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/strategies/casts.hpp"
#include "simulator/strategies/checkpointing.hpp"
#include "simulator/strategies/model_share.hpp"
#include "simulator/strategies/tuning.hpp"
#include "support/errors.hpp"

namespace memplan {

namespace {

void give_data(const Parameter& parameter, DType dtype) {
  if (parameter.tensor.has_data() && parameter.tensor.dtype() == dtype) return;
  parameter.tensor.set_data(buffer_for(parameter, "weight", Role::weights, parameter.numel(), dtype));
}

bool is_copy_of_module(const Parameter& parameter) {
  return parameter.name.find("modules_to_save") != std::string::npos;
}

bool is_upcast_norm(const Parameter& parameter, const Job& job) {
  return job.upcasts_norms && parameter.tensor.shape().rank() == 1 && mentions_any(parameter.name, {"norm", "ln"});
}

Kernels kernels_for(const Job& job, const ModelSpec& spec) {
  if (!job.uses_linear_attention_kernels) return {job.attention};
  const bool is_patched = spec.vision && job.attention == Attention::flash && job.recipe.fuses_delta_convolution;
  return {job.attention, is_patched ? DeltaRuleKernels::convolution_too : DeltaRuleKernels::rule_and_norm};
}

}  // namespace

Count numel_of(const Parameters& parameters) {
  Count total = 0;
  for (const Parameter* parameter : parameters) total += parameter->numel();
  return total;
}

Bytes bytes_of(const Parameters& parameters) {
  Bytes total = 0;
  for (const Parameter* parameter : parameters) total += parameter->bytes();
  return total;
}

Tensor buffer_for(const Parameter& parameter, const char* op, Role role, Count numel, DType dtype, Place place) {
  const Scoped owner(runtime().scope.module, parameter.owner);

  return buffer_of_copies(op, role, parameter.copies(), numel, dtype, place);
}

Tensor temporary_for(const Parameter& parameter, const char* op, Role role, Count numel, DType dtype) {
  const Scoped owner(runtime().scope.module, parameter.owner);
  return buffer(op, role, numel, dtype);
}

TunedModel::TunedModel(const Scenario& scenario)
    : TunedModel(
          scenario,
          with_cut_projections(scenario.model, scenario.job.deepspeed() ? scenario.job.deepspeed()->tensor_ranks : 1),
          scenario.job) {
  if (spec_.share.tensor == 1) return;
  cut_linear_layers(model_, false);
  Count largest = 0;
  for (const Parameter* parameter : all_) {
    const Count copies = parameter->name.find("_proj.") != std::string::npos ? spec_.share.tensor : 1;
    uncut_bytes_ += copies * parameter->numel() *
                    size_of(parameter->is_trainable() && job_.recipe.widens_trainable ? DType::fp32 : spec_.dtype);
    if (copies > 1) largest = std::max(largest, copies * parameter->numel());
  }
  uncut_bytes_ += largest * size_of(DType::bf16);  // each is cast, and then cut
}

TunedModel::TunedModel(const Scenario& scenario, const ModelSpec& spec, const Job& job) try
    : job_(job),
      ranks_(scenario.cluster.ranks),
      spec_(with_expert_breaks(spec, job)),
      model_(spec_, kernels_for(job, spec)),
      base_(model_.parameters()),
      total_parameters_(numel_of(base_) + spec.idle_parameters()) {
  if (spec.quantization.packs()) quantize();
  apply_tuning(model_, job, *scenario.trainer);
  const bool peft_asks_for_gradients = job.checkpoints && job.tuning == Tuning::lora && !spec.quantization.packs();
  if (job.tuning == Tuning::lora) {
    peft_model_.emplace(model_, "base_model");
    if (runtime().behaviour.peft_shares_backward_hooks) model_.backward_stand_in = &*peft_model_;
    if (model_.tower != nullptr) {
      model_.tower->input_requires_grad = peft_asks_for_gradients && runtime().behaviour.tower_input_requires_grad;
    }
  }
  // modeling_utils.py, gradient_checkpointing_enable, asks for them too, unless the trainer has replaced it.
  if (model_.tower != nullptr && job.checkpoints && !job.recipe.checkpoints_require_input_gradients) {
    model_.tower->input_requires_grad |= runtime().behaviour.tower_input_requires_grad;
  }
  if (const std::optional<TowerHabits>& habits = job.recipe.tower; habits && model_.tower != nullptr) {
    model_.tower->input_requires_grad = habits->input_requires_grad && job.tuning != Tuning::none;
    model_.embeds_ahead = habits->runs_ahead;
  }
  model_.embed_tokens->output_requires_grad = peft_asks_for_gradients || job.recipe.embeddings_require_gradients ||
                                              (job.checkpoints && job.recipe.backward_reaches_embeddings);
  if (std::holds_alternative<SequenceValues>(job.recipe.loss)) value_head_ = model_.make<ValueHead>(spec.hidden_size);
  model_.borrows_late = spec.liger.loss || fuses_head(job.recipe.loss);
  if (model_.borrows_late) model_.borrow_parameter(*model_.lm_head->own_parameters().front());
  all_ = model_.parameters();
  std::ranges::copy_if(all_, std::back_inserter(trainable_), &Parameter::is_trainable);
  if (trainable_.empty() && job.tuning != Tuning::none && spec.share.has_embedding && spec.share.has_head) {
    if (!job.choices.empty()) throw SettingError(Setting::trained_modules, "this leaves nothing to train");
    throw SettingError(job.frozen.language_model ? Setting::frozen_language_model : Setting::trained_layers,
                       "leaves nothing to train; name a layer or more");
  }
  enable_checkpointing(model_, job);
  if (const Fsdp* fsdp = job.fsdp(); fsdp && job.tuning != Tuning::none) enable_fsdp_checkpointing(model_, *fsdp);
  model_.embed_tokens->adds_noise = job.adds_embedding_noise;
  const DType as_loaded = job.zero_stage() == 3 ? job.half_precision.value_or(DType::fp32) : spec.dtype;
  model_.lm_head->upcasts_output = job.upcasts_logits && as_loaded != DType::fp32;
} catch (const SettingError& error) {  // The names of modules can only be checked here.
  throw InputError(fmt::format("{}: {}: {}", scenario.config, scenario.key_of(error.setting()), error.what()));
}

void TunedModel::checkpoint_without_reentry() {
  Job changed = job_;
  changed.checkpointing = Checkpointing::non_reentrant;
  enable_checkpointing(model_, changed);
  if (const Fsdp* fsdp = job_.fsdp()) enable_fsdp_checkpointing(model_, *fsdp);
}

// bitsandbytes takes every linear layer but the head, and checkpoints only the decoder's projections. Stacked experts
// are no linear layers, and usually stay as they are. Four-bit weights pose as floats, so that ZeRO-3 can shard them.
void TunedModel::quantize() {
  const ModelSpec& spec = model_.spec();
  const Quantization& format = spec.quantization;
  const auto pack = [&](const Tensor& weight, std::optional<QuantizedWeight>& slot) {
    quantized_.push_back(&slot.emplace(QuantizedWeight{&format, weight.shape(), spec.dtype, weight}));
    const bool poses =
        format.method == Quantization::Method::bnb4 && !format.packs_into_bytes && weight.shape().rank() == 2;
    const DType storage = poses ? format.compute_dtype : DType::int8;
    if (format.method != Quantization::Method::bnb8) {  // Int8Params keeps its shape, which a router may read.
      weight.impl()->layout = Layout::contiguous({ceil_div(weight.numel() * format.bits, 8 * size_of(storage))});
    }
    weight.impl()->dtype = storage;
  };
  for (Linear* layer : model_.all<Linear>()) {
    const std::string& name = layer->name();
    if ((layer == model_.lm_head && !format.takes_head) || mentions_any(name, format.spared)) continue;
    if (format.spares_routers && name.ends_with("mlp.gate")) continue;
    if (!format.is_bitsandbytes() && (name.ends_with("gate") || mentions_any(name, {"visual", "vision_tower"}))) {
      continue;
    }
    pack(layer->weight(), layer->quantized);
  }
  const bool are_stacked = spec.stacks_experts(runtime().behaviour.experts != ExpertsAre::looped_over_modules);
  for (SparseMoe* block :
       format.takes_stacked_experts&& are_stacked ? model_.all<SparseMoe>() : std::vector<SparseMoe*>()) {
    for (const auto weight : {SparseMoe::Weight::gate_up, SparseMoe::Weight::down}) {
      pack(block->tensor_of(weight), block->quantized(weight));
    }
  }
  std::unordered_map<int, std::size_t> places;
  for (const Parameter* parameter : base_) places.emplace(parameter->index(), places.size());
  std::ranges::sort(quantized_, {},
                    [&](const QuantizedWeight* weight) { return places.at(weight->packed.impl()->parameter); });
}

ModelOutput TunedModel::operator()(const Batch& batch) const {
  const bool caches_in_training =
      !job_.checkpoints && is_language_modelling(job_.objective) && job_.recipe.keeps_kv_cache;
  const bool is_asked_to_cache = (batch.keeps_kv_cache && !(job_.checkpoints && runtime().training)) ||
                                 (job_.recipe.evaluation_keeps_kv_cache && !runtime().training);
  const ExpertsSpec* experts = model_.spec().experts();
  const bool balances = experts != nullptr && (job_.adds_balancing_loss || experts->has_balancing_loss);
  Collected collected{.keeps_kv_cache = caches_in_training || is_asked_to_cache || job_.is<Chat>(),
                      .keeps_router_logits = balances && job_.megatron() == nullptr};
  const Holding cache(Holder::kv_cache, collected.kv_cache);
  ModelOutput output = run_language_model(batch, collected);
  if (value_head_ == nullptr) return output;
  output.values = (*value_head_)(collected.hidden_states.back());
  const Scoped scope(runtime().scope, {model_.loss_scope->id(), Role::logits});
  output.logits = to(output.logits, DType::fp32);
  return output;
}

ModelOutput TunedModel::run_language_model(const Batch& batch, Collected& collected) const {
  if (!peft_model_) return run_with_head(model_, batch, collected);
  ModelOutput output;
  const Tensor result = peft_model_->call({}, [&](const Tensor&) {
    output = run_with_head(model_, batch, collected);
    return output.loss ? output.loss : output.logits;
  });
  (output.loss ? output.loss : output.logits) = result;
  return output;
}

// The Trainer empties the cache before the engine takes the model (trainer.py, Trainer._inner_training_loop).
void TunedModel::end_loading() { runtime().record(Event::Kind::empty_cache); }

// The loader takes one segment for all the weights. In a distributed job it counts those that tensor parallelism could
// cut as if it did (modeling_utils.py, caching_allocator_warmup).
Bytes TunedModel::warm_up_bytes() const {
  Bytes total = 0;
  for (const Parameter* parameter : base_) {
    const std::string& name = parameter->name;
    const bool is_projection = name.find("layers.") != std::string::npos && name.find("_proj") != std::string::npos;
    const bool could_be_cut = runtime().behaviour.warm_up_counts_shards && !spec_.uses_remote_code && is_projection;
    total += parameter->bytes() / (could_be_cut ? ranks_ : 1);
  }
  return total;
}

void TunedModel::load(std::optional<DType> engine_dtype) const {
  if (job_.recipe.loads_on_host && !spec_.quantization.packs()) return move_from_host(engine_dtype);
  load_on_device();
  end_loading();
  if (engine_dtype) cast(*engine_dtype);
}

// `module.to(device)`, after any cast, so the device sees each parameter only in its last dtype.
void TunedModel::move_from_host(std::optional<DType> engine_dtype) const {
  load_on_host();
  const Tensor on_host = buffer("weight", Role::weights, bytes_of(all_), DType::int8, Place::host);
  for (const Parameter* parameter : all_) give_data(*parameter, engine_dtype.value_or(parameter->tensor.dtype()));
}

void TunedModel::load_on_device() const {
  Runtime& state = runtime();
  if (state.device.platform == Platform::cuda && state.behaviour.loader_warms_up_allocator &&
      !spec_.quantization.takes_stacked_experts) {
    state.record(Event::Kind::warm_up, warm_up_bytes());
  }
  buffer("weight", Role::weights, uncut_bytes_, DType::int8);
  auto next_quantized = quantized_.begin();
  for (const Parameter* parameter : base_) {
    if (next_quantized == quantized_.end() ||
        (*next_quantized)->packed.impl().get() != parameter->tensor.impl().get()) {
      give_data(*parameter, parameter->tensor.dtype());
      continue;
    }
    const QuantizedWeight& weight = **next_quantized++;
    const bool quantizes = weight.format->is_bitsandbytes() && !weight.format->is_in_checkpoint;
    const Tensor whole =
        temporary_for(*parameter, "weight", Role::weights, quantizes ? weight.shape.numel() : 0, weight.dtype);
    const bool comes_twice =
        (weight.format->method == Quantization::Method::bnb8 && state.behaviour.int8_weights_arrive_twice) ||
        weight.shape.rank() == 3;  // The loader stacks the experts' own matrices in a copy.
    const Tensor again =
        temporary_for(*parameter, "weight", Role::weights, comes_twice ? whole.numel() : 0, weight.dtype);
    give_data(*parameter, parameter->tensor.dtype());
    scales_.push_back(
        buffer_for(*parameter, "scales", Role::weights, parameter->copies() * weight.bytes_of_scales(), DType::int8));
  }
  load_buffers();
  // modeling_utils.py, _init_added_embeddings_weights_with_mean, centres the old table in fp32, beside the new one.
  // It then checks their covariance, in six matrices.
  if (const Tensor& table = model_.embed_tokens->weight(); job_.resizes_embeddings) {
    const Tensor resized = buffer("weight", Role::weights, table.numel(), table.dtype());
    buffer("sub", Role::weights, 2 * table.numel() + 6 * table.size(1) * table.size(1), DType::fp32);
  }
  for (const Parameter* parameter : base_) {
    if (is_upcast_norm(*parameter, job_)) {
      give_data(*parameter, DType::fp32);
    }
  }
  apply_casts(job_.recipe.casts_before_adapters, false);
  if (job_.merged_adapter) merge_adapter(*job_.merged_adapter);
  load_adapters();
  apply_casts(job_.recipe.casts_after_adapters, true);
  if (!job_.recipe.widens_trainable) return;
  for (const Parameter* parameter : trainable_) give_data(*parameter, DType::fp32);
}

void TunedModel::load_on_host() const {
  for (const QuantizedWeight* each : quantized_) {
    const QuantizedWeight& weight = *each;
    const Tensor whole = buffer("weight", Role::weights, weight.shape.numel(), weight.dtype);
    const Tensor packed = buffer("weight", Role::weights, weight.packed.bytes(), DType::int8);
    scales_.push_back(buffer_of_copies("scales", Role::weights, weight.packed.copies(),
                                       weight.packed.copies() * weight.bytes_of_scales(), DType::int8));
  }
  load_buffers();
  apply_casts(job_.recipe.casts_before_adapters, false);
  for (const Parameter* parameter : all_) {
    const bool is_added = parameter->index() >= std::ssize(base_);
    if (is_added) parameter->tensor.impl()->dtype = dtype_when_added(*parameter);
    const bool is_widened = is_added && !is_copy_of_module(*parameter) && job_.recipe.widens_adapters;
    if (is_widened || is_upcast_norm(*parameter, job_) || (parameter->is_trainable() && job_.recipe.widens_trainable)) {
      parameter->tensor.impl()->dtype = DType::fp32;
    }
  }
  apply_casts(job_.recipe.casts_after_adapters, true);
}

void TunedModel::apply_casts(const std::vector<Cast>& casts, bool has_adapters) const {
  for (const Cast& cast : casts) {
    for (const Parameter* parameter : parameters_of(cast.part, model_)) {
      if (!has_adapters && parameter->index() >= std::ssize(base_)) continue;
      if (parameter->tensor.has_data()) give_data(*parameter, cast.dtype);
      parameter->tensor.impl()->dtype = cast.dtype;
    }
  }
}

// PEFT makes an adapter in the dtype that its base layer was loaded in, and copies a module as it is by then.
DType TunedModel::dtype_when_added(const Parameter& parameter) const {
  return is_copy_of_module(parameter) || quantized_.empty() ? base_.front()->tensor.dtype() : spec_.dtype;
}

// PEFT holds the file's tensors beside the adapter's, in float32, and then spells out and scales one layer's update at
// a time.
void TunedModel::merge_adapter(const Lora& lora) const {
  Count numel = 0;
  Count largest = 0;
  for (const Linear* layer : model_.all<Linear>()) {
    const bool is_adapted = lora.targets.empty() ? layer != model_.lm_head : mentions_any(layer->name(), lora.targets);
    if (!is_adapted) continue;
    numel += layer->copies() * lora.rank * (layer->in_features() + layer->out_features());
    largest = std::max(largest, layer->in_features() * layer->out_features());
  }
  for (const Parameter* parameter : base_) {
    if (mentions_any(parameter->name, lora.whole_modules)) numel += parameter->numel();
  }
  const Tensor adapter = buffer("adapter", Role::weights, numel, DType::fp32);
  buffer("saved adapter", Role::weights, numel, DType::fp32);
  const Tensor update = buffer("mm", Role::weights, largest, DType::fp32);
  buffer("mul", Role::weights, largest, DType::fp32);
}

void TunedModel::load_buffers() const {
  for (const IdleWeights& idle : spec_.idle_weights) {
    idle_.push_back(buffer("weight", Role::weights, idle.numel, idle.are_fp32 ? DType::fp32 : spec_.dtype));
  }
  if (job_.recipe.drops_idle_weights) idle_.clear();
  for (const Parameter& buffer : model_.buffers) give_data(buffer, buffer.tensor.dtype());
}

// PEFT may widen all but the copies of whole modules.
void TunedModel::load_adapters() const {
  Parameters added;
  std::ranges::copy_if(trainable_, std::back_inserter(added),
                       [&](const Parameter* p) { return p->index() >= std::ssize(base_); });
  for (const Parameter* parameter : added) {
    const DType dtype = dtype_when_added(*parameter);
    // Under ZeRO-3 the original is gathered to be copied (PEFT's utils/other.py, ModulesToSaveWrapper.update).
    const bool gathers = is_copy_of_module(*parameter) && !base_.front()->tensor.has_data();
    const Tensor original = buffer("all_gather", Role::gathered_weights, gathers ? parameter->numel() : 0, dtype);
    give_data(*parameter, dtype);
  }
  for (const Linear* layer :
       job_.lora.is_dora || job_.lora.start != Lora::Start::at_random ? model_.all<Linear>() : std::vector<Linear*>()) {
    if (layer->adapter) layer->adapter->initialize();
  }
  if (!quantized_.empty()) {  // The adapters of quantized layers may be in fp32 from the start, unlike the embedding's.
    std::stable_partition(added.begin(), added.end(),
                          [](const Parameter* p) { return !mentions_any(p->name, {"lora_embedding"}); });
  }
  for (const Parameter* parameter : added) {
    if (job_.recipe.widens_adapters && !is_copy_of_module(*parameter)) give_data(*parameter, DType::fp32);
  }
  for (const Parameter* parameter : job_.recipe.redraws_adapters ? added : Parameters()) {
    if (!mentions_any(parameter->name, {"lora_A"})) continue;
    temporary_for(*parameter, "to", Role::weights, parameter->numel_of_one(), parameter->tensor.dtype());
  }
}

void TunedModel::cast(DType dtype) const {
  for (const Parameter* parameter : parameters_of(Cast::Of::all, model_)) {
    if (parameter->tensor.has_data() && is_float(parameter->tensor.dtype())) give_data(*parameter, dtype);
  }
  for (const Parameter& buffer : model_.buffers) give_data(buffer, dtype);
}

void TunedModel::cast_trainable(DType dtype) const {
  for (const Parameter* parameter : trainable_) {
    if (parameter->tensor.has_data()) give_data(*parameter, dtype);
  }
}

std::vector<Parameters> TunedModel::optimizer_groups() const {
  if (job_.deepspeed() && job_.deepspeed()->names_optimizer) return {trainable_};
  const std::vector<std::string> apart =
      job_.lora.has_own_rates ? std::vector<std::string>{"lora_B"} : std::vector<std::string>{"bias", "norm."};
  // transformers' trainer.py, get_decay_parameter_names, also spares each LayerNorm, whatever its name.
  std::set<ModuleId> layer_norms;
  for (const Norm* norm : job_.lora.has_own_rates ? std::vector<Norm*>() : model_.all<Norm>()) {
    if (norm->own_parameters().size() == 2) layer_norms.insert(norm->id());
  }
  std::vector<Parameters> groups(2);
  for (Parameter* parameter : trainable_) {
    groups[mentions_any(parameter->name, apart) || layer_norms.contains(parameter->owner) ? 1 : 0].push_back(parameter);
  }
  std::erase(groups, Parameters());
  return groups;
}

}  // namespace memplan
