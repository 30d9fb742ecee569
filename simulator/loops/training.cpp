#include "simulator/loops/training.hpp"

#include <array>

#include "simulator/data/batches.hpp"
#include "simulator/loops/inference.hpp"
#include "simulator/loops/pipeline.hpp"
#include "simulator/losses/objectives.hpp"
#include "simulator/losses/preference.hpp"
#include "simulator/strategies/activation_offload.hpp"
#include "simulator/strategies/engine.hpp"
#include "simulator/strategies/model_share.hpp"

namespace memplan {
namespace {

constexpr std::size_t kSettledStep = 2;  // it is timed, and the evaluation follows it
constexpr int kEvalBatches = 2;
constexpr std::size_t kEventsPerLayer = 16384;  // a guess, to spare the copying as the list grows

// The job as it applies to a model that does not train.
Job without_training(Job job) {
  if (job.tuning != Tuning::full) job.recipe.casts_before_adapters.clear();  // Without adapters, both load alike.
  job.recipe.casts_after_adapters.clear();
  if (auto* fsdp = std::get_if<Fsdp>(&job.parallelism); fsdp != nullptr && job.recipe.reference_loads_on_device) {
    fsdp->loads_on_host = job.recipe.loads_on_host = false;
  }
  job.tuning = Tuning::none;
  job.merged_adapter.reset();
  job.lora.start = Lora::Start::at_random;
  job.checkpoints = job.adds_embedding_noise = job.adds_balancing_loss = job.upcasts_logits = job.upcasts_norms = false;
  return job;
}

// A reference that is loaded in a dtype of its own does not go through the policy's casts.
Job job_of_reference(const Scenario& scenario) {
  Job job = without_training(scenario.job);
  if (scenario.reference && scenario.reference->dtype != scenario.model.dtype) job.recipe.casts_before_adapters.clear();
  return job;
}

// The micro-batches of each optimizer step. The first step only has to make the optimizer's state, the second then
// shows a micro-step without gradients and one with them, and a third shows what an evaluation leaves behind.
std::vector<std::vector<BatchShape>> steps_to_run(const Job& job, const Workload& workload, bool skips_repeats) {
  if (!workload.steps.empty()) return workload.steps;
  const auto step = [&](Count micro_steps) { return std::vector(micro_steps, workload.train); };
  if (!skips_repeats || job.accumulation == 1) return std::vector(3, step(job.accumulation));
  const Count first = job.zero_stage() == 3 ? 2 : 1;  // ZeRO-3 keeps for good what it decides in its second micro-step
  std::vector steps(workload.eval ? 3 : 2, step(distinct_micro_steps(job)));
  steps.front() = step(first);
  // An evaluation can upset its trace, which it then follows, records, decides on and uses in one micro-step each.
  if (workload.eval && job.zero_stage() == 3) steps.back() = step(std::min<Count>(job.accumulation, 4));
  return steps;
}

// transformers/trainer.py, Trainer._inner_training_loop.
class TrainingLoop {
 public:
  TrainingLoop(const Scenario& scenario, const Workload& workload, const RecordingOptions& options)
      : scenario_(scenario),
        job_(scenario.job),
        workload_(workload),
        options_(options),
        model_(scenario),
        reference_job_(job_of_reference(scenario)) {
    if (scenario.reference) {
      // The policy is loaded first, and sharded last.
      const bool waits_whole = job_.fsdp() && !job_.fsdp()->loads_on_host && !job_.recipe.loads_on_host;
      const Bytes widened = job_.recipe.widens_trainable
                                ? size_of(DType::fp32) * numel_of(model_.trainable()) - bytes_of(model_.trainable())
                                : 0;
      const Tensor policy =
          buffer("weight", Role::weights, waits_whole ? bytes_of(model_.all()) + widened : 0, DType::int8);
      const Job like_policy = without_training(job_);
      std::array<std::optional<TunedModel>, 2> policy_and_spare;
      Tensor their_shards;
      if (job_.recipe.loads_spare_reference && job_.zero_stage() < 3) {
        for (auto& loaded : policy_and_spare) loaded.emplace(scenario, scenario.model, like_policy).load();
      } else if (job_.deepspeed() && job_.zero_stage() < 3 &&
                 (!job_.recipe.casts_before_adapters.empty() || scenario.model.dtype == DType::fp32)) {
        policy_and_spare.front().emplace(scenario, scenario.model, like_policy).load();  // DeepSpeed narrows it last.
      } else if (job_.recipe.loads_spare_reference) {
        const Place place = job_.deepspeed()->parameter_offload ? Place::host : Place::device;
        const Bytes each = bytes_of(model_.all()) / scenario.cluster.ranks;
        their_shards = buffer("shard", Role::weights, 2 * each, DType::int8, place);
      }
      reference_ = make_predictor(reference_model_.emplace(scenario, *scenario.reference, reference_job_),
                                  reference_job_, scenario.cluster.ranks);
      for (const Parameter* parameter : reference_model_->all()) {
        if (!job_.recipe.freezes_reference) parameter->tensor.set_requires_grad();
      }
    }
    engine_ = make_engine(model_, scenario, workload.rank);
    runtime().recording.parameters = model_.counts();
  }

  void train() {
    precompute_reference_scores();
    if (job_.resumes) engine_->resume();
    if (job_.recipe.reference_ends_reentry && workload_.eval && scenario_.schedule.evaluates_first) {
      model_.checkpoint_without_reentry();
    }
    if (workload_.is_in_parts) return train_in_parts();
    // ZeRO-3 keeps what it decides there, when it has seen no backward pass that would use a parameter again.
    if (workload_.eval && scenario_.schedule.evaluates_first && job_.zero_stage() == 3) evaluate(*workload_.eval);
    for (std::size_t step = 1;
         const std::vector<BatchShape>& shapes : steps_to_run(job_, workload_, options_.skips_repeats)) {
      const Count micro_steps = std::ssize(shapes);
      fetch_batches(shapes);
      if (job_.accumulation > 1) engine_->enter_no_sync();
      for (const Batch& batch : batches_) {
        const bool ends_step = &batch == &batches_.back();
        const bool stands_for_skipped = &batches_.back() - &batch == 1;
        times_ = step != kSettledStep ? 0 : stands_for_skipped ? job_.accumulation - micro_steps + 1 : 1;
        if (!micro_step(batch, ends_step)) return;
      }
      runtime().record(Event::Kind::step_end);
      if (step++ == kSettledStep && workload_.eval) evaluate(*workload_.eval);
    }
    if (!workload_.steps.empty()) return;
    runtime().enter(Phase::save);
    engine_->save();
    if (job_.reloads_best && job_.deepspeed()) engine_->resume();  // DeepSpeed reads the whole checkpoint back
  }

 private:
  void precompute_reference_scores() {
    const auto* loss = std::get_if<PreferenceLoss>(&job_.recipe.loss);
    if (loss == nullptr || loss->precomputed_batch == 0) return;
    BatchShape shape = workload_.train;
    shape.samples = (job_.takes_pairs() ? 2 : 1) * loss->precomputed_batch;
    shape.padding = shape.is_padded() ? std::max<Count>(shape.padding * shape.samples / workload_.train.samples, 1) : 0;
    const Scoped evaluating(runtime().training, false);
    Batch batch = make_batch(shape, scenario_);
    const bool has_own = loss->precomputes_in_autocast || (job_.is<Dpo>() && job_.recipe.autocasts_preference_loss);
    batch.skips_autocast = !reference_ && !has_own;
    precompute_reference(*loss, *engine_, reference_.get(), std::move(batch));
  }

  void train_in_parts() {
    Runtime& state = runtime();
    for (const std::vector<BatchShape>& shapes : workload_.steps) {
      for (const BatchShape& shape : shapes) {
        const bool begins_step = &shape == &shapes.front();
        state.recording.begin_part(Phase::forward, begins_step);
        state.enter(Phase::forward);
        batches_ = {make_batch(shape, scenario_)};
        if (begins_step && job_.accumulation > 1) engine_->enter_no_sync();
        if (!micro_step(batches_.front(), &shape == &shapes.back())) return;
      }
    }
    if (workload_.eval) evaluate(*workload_.eval);
    state.recording.begin_part(Phase::save);
    state.enter(Phase::save);
    engine_->save();
  }

  bool should_continue() const { return !options_.should_continue || options_.should_continue(runtime().recording); }

  void enter_pass(Phase phase) {
    phase_ = phase;
    runtime().enter(phase);
    runtime().work = {};
  }

  void end_pass() const {
    if (times_ > 0) {
      runtime().recording.step.push_back(
          {runtime().work, static_cast<double>(times_), phase_ != Phase::optimizer_step});
    }
  }

  // All of a step's batches go to the device before the first is used.
  void fetch_batches(const std::vector<BatchShape>& shapes) {
    std::vector<Batch> batches;
    batches.reserve(shapes.size());
    for (const BatchShape& shape : shapes) batches.push_back(make_batch(shape, scenario_));
    const Bytes others = (job_.accumulation - std::ssize(shapes)) * bytes_of(batches.front());
    other_batches_ = buffer("queued batches", Role::activations, others, DType::boolean);
    batches_ = std::move(batches);
    if (!job_.recipe.holds_next_batch) return;
    next_batch_ = buffer("next batch", Role::activations, bytes_of(batches_.front()), DType::boolean, Place::host);
  }

  bool micro_step(const Batch& batch, bool ends_step) {
    Runtime& state = runtime();
    enter_pass(Phase::forward);
    std::shared_ptr<SavedTensorHooks> offload = make_activation_offload(job_, model_, last_offloaded_node_);
    const Scoped hooks(state.saved_tensor_hooks, offload.get());
    Tensor loss = compute_loss(job_, *engine_, reference_.get(), batch);
    if (job_.recipe.reference_ends_reentry) model_.checkpoint_without_reentry();
    end_pass();
    if (!should_continue()) return false;
    if (job_.empty_cache_steps > 0) state.record(Event::Kind::empty_cache);
    enter_pass(Phase::backward);
    engine_->backward(loss, ends_step);
    state.saved_tensor_hooks = nullptr;
    offload.reset();
    end_pass();
    enter_pass(Phase::optimizer_step);
    if (!job_.deepspeed()) loss = {};  // DeepSpeed steps inside the call to backward, while the graph is still held
    if (ends_step) engine_->step();
    end_pass();
    state.record(Event::Kind::synchronize);  // the Trainer looks at every loss
    return should_continue();
  }

  void evaluate(const BatchShape& shape) {
    Runtime& state = runtime();
    const Scoped evaluating(state.training, false);
    const Scoped no_grad(state.grad_enabled, false);
    for (int i = 0; i < kEvalBatches; ++i) {
      if (workload_.is_in_parts) state.recording.begin_part(Phase::eval);
      if (i == 0 || workload_.is_in_parts) state.enter(Phase::eval);
      if (const auto* loss = std::get_if<PreferenceLoss>(&job_.recipe.loss); loss && loss->precomputes_late && i == 0) {
        precompute_reference(*loss, *engine_, reference_.get(), make_batch(shape, scenario_));
      }
      evaluate_batch(shape);
    }
    state.record(Event::Kind::synchronize);
    state.enter(Phase::optimizer_step);
  }

  void evaluate_batch(BatchShape shape) {
    shape.length += job_.generated_tokens;
    if (job_.generated_tokens > 0) {
      // PeftModel.generate goes to the inner model, past the `forward` that accelerate has wrapped.
      Batch batch = make_batch(shape, scenario_);
      batch.skips_autocast = job_.tuning == Tuning::lora;
      return generate(*engine_, scenario_.model, std::move(batch));
    }
    // trainer.py, Trainer.evaluation_loop, gathers each batch's logits from all ranks, and joins them to the earlier
    // ones in a copy. This is the last batch before they leave the device.
    const Count kept = job_.kept_eval_batches;
    const Count ranks = scenario_.cluster.ranks;
    const DType of_head = job_.deepspeed()      ? job_.half_precision.value_or(DType::fp32)
                          : job_.half_precision ? DType::fp32
                                                : scenario_.model.dtype;
    const bool widens = scenario_.model.head.widens_logits || runtime().behaviour.model_upcasts_logits;
    const DType dtype = widens ? DType::fp32 : of_head;
    const auto logits_of = [&](const char* op, Count batches) {
      return batches > 0
                 ? buffer(op, Role::logits, batches * shape.samples * shape.length * scenario_.model.vocabulary, dtype)
                 : Tensor();
    };
    const Tensor earlier = logits_of("cat", (kept - 1) * ranks);
    {
      // The loop's variable still has the batch before, unless that is all that was kept.
      const Tensor previous = logits_of("all_gather", kept > 2 ? ranks : 0);
      compute_loss(job_, *engine_, reference_.get(), make_batch(shape, scenario_));
    }
    if (kept == 0) return;
    const Tensor gathered = logits_of("all_gather", ranks);
    logits_of("cat", std::max(kept > 1 ? kept * ranks : 0, Count{1}));
  }

  const Scenario& scenario_;
  const Job& job_;
  const Workload& workload_;
  const RecordingOptions& options_;
  TunedModel model_;
  Job reference_job_;
  std::optional<TunedModel> reference_model_;
  std::unique_ptr<Predictor> reference_;
  std::unique_ptr<Engine> engine_;
  Ref<Node> last_offloaded_node_;
  std::vector<Batch> batches_;
  Tensor other_batches_;
  Tensor next_batch_;
  Holding holding_{[this](References& references) {
    references.add(Holder::batches, other_batches_);
    for (const Batch& batch : batches_) {
      references.add(Holder::batches, batch.input_ids, batch.attention_mask, batch.labels, batch.position_ids,
                     batch.image_pixels, batch.frame_pixels, batch.audio_features);
    }
  }};
  Phase phase_ = Phase::setup;
  Count times_ = 0;  // the timed micro-steps that the present one stands for
};

}  // namespace

Count distinct_micro_steps(const Job& job) {
  return std::min<Count>(job.accumulation, job.fsdp() || job.zero_stage() == 1 ? 3 : 2);
}

Recording record_training(const Scenario& scenario, const Workload& workload, const RecordingOptions& options) try {
  Recording recording{.keeps_origins = options.keeps_origins, .keeps_events = options.keeps_events};
  if (options.keeps_events) recording.events.reserve(kEventsPerLayer * scenario.model.depth());
  std::size_t end = 0;  // what is freed as the Trainer is taken down is no part of the run
  try {
    Runtime state(recording, scenario.cluster.device, scenario.stack.behaviour);
    state.observer = options.observer;
    state.separates_workspaces = scenario.cluster.separates_workspaces;
    state.ranks_per_node = scenario.cluster.ranks_per_node();
    std::optional<Pipeline> pipeline;
    std::optional<Inference> chat;
    std::optional<TrainingLoop> trainer;
    if (scenario.job.is<Chat>()) {
      chat.emplace(scenario, workload);
    } else if (scenario.job.megatron()) {
      pipeline.emplace(scenario, workload, options).train();
    } else {
      trainer.emplace(scenario, workload, options).train();
    }
    end = recording.events.size();
  } catch (const Observer::SeenEnough&) {
    end = 0;
  }
  recording.events.resize(end);
  return recording;
} catch (const SettingError& error) {
  throw InputError(scenario.key_of(error.setting()) + ": " + error.what());
}

Count count_parameters(const ModelSpec& model) {
  Recording unused;
  const Device device;
  const Behaviour behaviour;
  const Runtime state(unused, device, behaviour);
  return numel_of(CausalLm(model, {}).parameters()) + model.idle_parameters();
}

ParameterCounts count_parameters(const Scenario& scenario) {
  Recording unused;
  const Runtime state(unused, scenario.cluster.device, scenario.stack.behaviour);
  // Megatron joins some projections, which then share an adapter.
  const ModelSpec whole = scenario.job.megatron() ? megatron_chunk(scenario.model, {}, 0) : scenario.model;
  return TunedModel(scenario, whole, scenario.job).counts();
}

}  // namespace memplan
