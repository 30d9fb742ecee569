#include "simulator/losses/preference.hpp"

#include <vector>

#include "simulator/losses/fused_heads.hpp"
#include "simulator/losses/log_probabilities.hpp"
#include "simulator/models/causal_lm.hpp"
#include "simulator/operators/autocast.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/runtime.hpp"

namespace memplan {
namespace {

using LoggedLogits = PreferenceLoss::Logged;

// The variables that one model's turn leaves behind.
struct PreferencePass {
  ModelOutput output;
  Tensor logits;  // shifted
  Tensor scores;
  Tensor language_loss;
  Tensor sorted;
};

class WithoutAutocast final : public Predictor {
 public:
  explicit WithoutAutocast(Predictor& model) : model_(model) {}

  ModelOutput forward(const Batch& batch) override {
    const Autocast off(std::nullopt);
    return model_.forward(batch);
  }

 private:
  Predictor& model_;
};

// Runs `run` on the reference, outside autograd.
template <typename Run>
auto as_reference(Predictor& policy, Predictor* reference, Run run) {
  Runtime& state = runtime();
  const Scoped no_grad(state.grad_enabled, false);
  const Scoped adapters(state.adapters_are_off, reference == nullptr);
  const Scoped mode(state.training, state.training && reference == nullptr);
  return run(reference != nullptr ? *reference : policy);
}

Tensor scores_of(const Tensor& logits, PreferenceLoss::Softmax softmax) {
  using enum PreferenceLoss::Softmax;
  if (softmax == whole) return sum(gather(autocast_log_softmax(logits)), 0);
  // trl/kernels/logprob_entropy.py keeps the logits, and makes only their gradient.
  if (softmax == in_kernel && runtime().device.platform == Platform::cuda) return sum(gather(logits), 0);
  return selective_log_softmax(logits);
}

PreferencePass run_and_score(const PreferenceLoss& loss, Predictor& model, const Batch& batch) {
  using enum PreferenceLoss::Shift;
  if (loss.tiles) return {.scores = model.forward(batch).loss};
  PreferencePass pass{.output = model.forward(batch)};
  const Scoped role(runtime().scope.role, Role::logits);
  pass.logits = loss.shift == none ? pass.output.logits : without_last_token(pass.output.logits);
  if (loss.shift == copy) pass.logits = contiguous(pass.logits);
  pass.scores = scores_of(pass.logits, loss.softmax);
  return pass;
}

// At worst a sample is all answer.
void copy_halves(const Tensor& logits) {
  const Shape half{logits.numel() / logits.size(-1) / 2, logits.size(-1)};
  for (int side = 0; side < 2; ++side) empty("index", half, logits.dtype());
}

Tensor loss_of_chosen(const Tensor& logits) {
  const Tensor chosen = without_last_token(slice(logits, 0, logits.size(0) / 2));
  const Count rows = chosen.numel() / chosen.size(-1);
  return cross_entropy(reshape(chosen, {rows, chosen.size(-1)}), empty("labels", Shape{rows}, DType::int64));
}

// DPOTrainer.concatenated_forward and KTOTrainer.forward, or the same steps of their later `_compute_loss`.
PreferencePass take_turn(const PreferenceLoss& loss, Predictor& model, const Batch& batch, bool is_policy) {
  Tensor mismatched;
  if (loss.scores_mismatches) {
    const Scoped no_grad(runtime().grad_enabled, false);
    mismatched = run_and_score(loss, model, batch).logits;
    if (!loss.keeps_mismatches) mismatched.reset();
  }
  PreferencePass pass = run_and_score(loss, model, batch);
  if (loss.tiles) return pass;
  const Scoped role(runtime().scope.role, Role::logits);
  if (loss.language_loss != PreferenceLoss::LanguageLoss::none) pass.language_loss = loss_of_chosen(pass.output.logits);
  if (loss.logged == LoggedLogits::sorted && (is_policy || !loss.keeps_outputs)) {
    pass.sorted = empty_like("index", pass.output.logits);
  }
  if (loss.keeps_outputs) return pass;
  if (loss.logged == LoggedLogits::halves) copy_halves(pass.logits);
  pass.output = {};
  pass.logits.reset();
  return pass;
}

// At worst all samples have the same tag.
void log_policy(const PreferenceLoss& loss, const Tensor& logits, Count padding) {
  const Scoped role(runtime().scope.role, Role::logits);
  const bool has_kernel =
      loss.softmax == PreferenceLoss::Softmax::in_kernel && runtime().device.platform == Platform::cuda;
  if (loss.logs_entropy && !has_kernel) measure_entropy(logits);
  if (loss.logged == LoggedLogits::halves) copy_halves(logits);
  if (loss.logged != LoggedLogits::sorted_and_masked) return;
  const Tensor sorted = empty("index_select", logits.shape(), logits.dtype());
  empty("index", {logits.numel() / logits.size(-1) - padding, logits.size(-1)}, logits.dtype());
}

// DPOTrainer._compute_loss_liger calls each model's decoder itself, and so outside accelerate's autocast.
Tensor loss_by_pair(const PreferenceLoss& loss, Predictor& policy, Predictor* reference, Batch batch) {
  std::vector<Tensor> weights;
  batch.skips_autocast = true;
  batch.head = [&weights](const CausalLm& model, const Batch& /*batch*/, const Tensor& hidden) {
    weights.push_back(model.lm_head->weight());
    return hidden;
  };
  const auto turn = [&](Predictor& model) {
    PreferencePass pass{.output = model.forward(batch)};
    pass.scores = without_last_token(pass.output.loss);
    if (loss.shift == PreferenceLoss::Shift::copy) pass.scores = contiguous(pass.scores);
    return pass;
  };
  const PreferencePass own = turn(policy);
  const PreferencePass other = as_reference(policy, reference, turn);
  const Scoped role(runtime().scope.role, Role::logits);
  return liger_preference_loss(own.scores, weights.front(), weights.back());
}

Batch asking_for_scores(const PreferenceLoss& loss, Batch batch, bool caches) {
  if (loss.tiles) batch.head = tiled_head(*loss.tiles);
  if (!loss.tiles && loss.softmax != PreferenceLoss::Softmax::by_pair) batch.wanted = Wanted::logits;
  batch.wants_hidden_states = loss.wants_hidden_states;
  batch.keeps_kv_cache = caches;
  return batch;
}

PreferencePass reference_turn(const PreferenceLoss& loss, Predictor& policy, Predictor* reference, Batch batch) {
  batch = asking_for_scores(loss, batch, reference != nullptr ? loss.reference_caches : loss.policy_caches);
  return as_reference(policy, reference, [&](Predictor& model) { return take_turn(loss, model, batch, false); });
}

}  // namespace

Tensor compute_preference_loss(const PreferenceLoss& loss, const Job& job, Predictor& policy, Predictor* reference,
                               Batch batch) {
  // This autocast names no dtype, so it is float16 wherever the model has none of its own.
  const std::optional<DType> outer = job.deepspeed() ? DType::fp16 : job.half_precision;
  const Autocast autocast(job.recipe.autocasts_preference_loss ? outer : runtime().autocast);
  WithoutAutocast engine(policy);
  const bool is_shielded = job.deepspeed() && runtime().behaviour.deepspeed_turns_autocast_off;
  batch = asking_for_scores(loss, batch, loss.policy_caches);
  if (loss.softmax == PreferenceLoss::Softmax::by_pair) return loss_by_pair(loss, policy, reference, batch);
  const PreferencePass own = take_turn(loss, is_shielded ? engine : policy, batch, true);
  const bool runs_reference = job.reference != Reference::none && loss.precomputed_batch == 0;
  const PreferencePass other = runs_reference ? reference_turn(loss, policy, reference, batch) : PreferencePass();
  if (own.logits) log_policy(loss, own.logits, batch.shape.padding);
  const Tensor total = sum(own.scores, 0);
  const bool trains_on_both = own.language_loss && loss.language_loss == PreferenceLoss::LanguageLoss::trained;
  return trains_on_both ? add({total, own.language_loss}) : total;
}

// KTOTrainer.compute_reference_log_probs runs both passes before it scores either, and logs nothing.
void precompute_reference(PreferenceLoss loss, Predictor& policy, Predictor* reference, Batch batch) {
  if (loss.scores_mismatches) {
    loss.keeps_mismatches = true;
    loss.logged = LoggedLogits::nothing;
  }
  reference_turn(loss, policy, reference, std::move(batch));
}

}  // namespace memplan
