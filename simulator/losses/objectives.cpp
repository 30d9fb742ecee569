#include "simulator/losses/objectives.hpp"

#include <algorithm>

#include "simulator/losses/cut_cross_entropy.hpp"
#include "simulator/losses/fused_heads.hpp"
#include "simulator/losses/log_probabilities.hpp"
#include "simulator/losses/preference.hpp"
#include "simulator/losses/token_losses.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/runtime.hpp"

namespace memplan {

namespace {

struct Scored {
  Tensor logits;
  Tensor log_probabilities;
};

Scored score(Predictor& model, const Batch& batch) {
  Tensor logits = model.forward(batch).logits;
  const Scoped role(runtime().scope.role, Role::logits);
  logits = to(logits, DType::fp32);
  Tensor of_labels = pick(log_softmax(slice(logits, 1, std::max<Count>(logits.size(1) - 1, 1))), 1);
  return {logits, sum(std::move(of_labels), 1)};
}

// KTO also scores each prompt with another's answer, and copies the logits to sort them by their tags.
Scored score_with_mismatches(Predictor& model, const Batch& batch) {
  const Scored target = score(model, batch);
  const Scoped no_grad(runtime().grad_enabled, false);
  score(model, batch);
  const Scoped role(runtime().scope.role, Role::logits);
  return {empty_like("index", target.logits), target.log_probabilities};
}

using Scorer = Scored (*)(Predictor& model, const Batch& batch);

Tensor preference_loss(const Job& job, Scorer run, Predictor& policy, Predictor* reference, const Batch& batch) {
  const Scored scored = run(policy, batch);
  if (job.reference != Reference::none) {
    Runtime& state = runtime();
    const Scoped no_grad(state.grad_enabled, false);
    const Scoped adapters(state.adapters_are_off, reference == nullptr);
    const Scoped mode(state.training, state.training && reference == nullptr);
    run(reference != nullptr ? *reference : policy, batch);
  }
  return sum(scored.log_probabilities, 0);
}

}  // namespace

Tensor compute_loss(const Job& job, Predictor& policy, Predictor* reference, Batch batch) {
  const Overloaded cases{
      [&](ModelLoss) { return policy.forward(batch).loss; },
      [&](const ModelLossWithMetrics& loss) {
        const ModelOutput output = policy.forward(batch);
        measure_entropy_and_accuracy(loss, output.logits);
        return output.loss;
      },
      [&](const SequenceLogProbabilities& loss) {
        if (!loss.passes_labels) batch.wanted = Wanted::logits;
        return preference_loss(job, loss.scores_mismatches ? &score_with_mismatches : &score, policy, reference, batch);
      },
      [&](const TiledLogProbabilities& tiles) {
        batch.head = tiled_head(tiles);
        return sum(policy.forward(batch).loss, 0);
      },
      [&](const CheckpointedLoss& loss) {
        batch.head = checkpointed_head(loss);
        return policy.forward(batch).loss;
      },
      [&](CutCrossEntropy loss) {
        batch.head = cut_cross_entropy(loss);
        return policy.forward(batch).loss;
      },
      [&](const PreferenceLoss& loss) { return compute_preference_loss(loss, job, policy, reference, batch); },
      [&](SequenceScores) {
        batch.wanted = Wanted::logits;
        return sum(sum(policy.forward(batch).logits, 1), 0);
      },
      [&](const TokenLosses& loss) { return compute_token_losses(loss, policy, batch); },
      [&](AnchoredLoss) { return compute_anchored_loss(policy, *reference, batch); },
      [&](SequenceValues) {
        batch.wanted = Wanted::values;
        const ModelOutput output = policy.forward(batch);
        return sum(sum(output.values, 1), 0);
      }};
  return std::visit(cases, job.recipe.loss);
}

}  // namespace memplan
