#include "simulator/loops/inference.hpp"

#include <algorithm>

#include "simulator/data/batches.hpp"
#include "simulator/strategies/engine.hpp"
#include "simulator/strategies/saving.hpp"

namespace memplan {
namespace {

// An automatic device map fills each card up to an even share of the weights and 1.25 layers more (accelerate's
// utils/modeling.py, get_balanced_memory). So no card holds more than these layers with the embedding and the head.
ModelSpec fullest_card(const Scenario& scenario) {
  ModelSpec model = scenario.model;
  const Count cards = scenario.cluster.ranks;
  if (std::get<Chat>(scenario.job.objective).task == Chat::Task::prediction || cards == 1) return model;
  const Count layers = std::min(model.depth(), ceil_div(4 * model.depth() + 5 * cards, 4 * cards));
  // Dense layers come first, and are the lighter ones. A layer that borrows its keys needs those before it.
  const auto first = model.layers.back().borrows_keys() ? model.layers.begin() : model.layers.end() - layers;
  model.layers = std::vector(first, first + layers);
  return model;
}

}  // namespace

void generate(Predictor& predictor, const ModelSpec& model, Batch batch) {
  batch.wanted = Wanted::next_token;
  batch.keeps_kv_cache = true;
  const ModelOutput output = predictor.forward(batch);
  const ExpertsSpec* experts = model.experts();
  if (experts == nullptr || runtime().behaviour.experts != ExpertsAre::grouped) return;
  // Each new token gets copies of its experts' weights (generation/utils.py, _optimize_model_for_decode, and
  // integrations/moe.py, batched_mm_experts_forward).
  const Count copies = batch.shape.samples * experts->per_token;
  const Tensor gate_up = empty("index", {copies, 2 * experts->width, model.hidden_size}, model.dtype);
  empty("index", {copies, model.hidden_size, experts->width}, model.dtype);
}

Inference::Inference(const Scenario& scenario, const Workload& workload)
    : spec_(fullest_card(scenario)), model_(scenario, spec_, scenario.job) {
  Runtime& state = runtime();
  const Chat& chat = std::get<Chat>(scenario.job.objective);
  state.recording.parameters = model_.counts();
  if (spec_.depth() < scenario.model.depth()) state.recording.parameters = TunedModel(scenario).counts();
  state.training = state.grad_enabled = false;
  const Tensor on_host =
      buffer("weight", Role::weights, chat.stays_on_host ? bytes_of(model_.all()) : 0, DType::int8, Place::host);
  if (!chat.stays_on_host) predictor_ = make_predictor(model_, scenario.job, 1);
  state.enter(Phase::forward);
  if (chat.task != Chat::Task::merging) generate(*predictor_, spec_, make_batch(workload.train, scenario));
  state.record(Event::Kind::step_end);
  if (chat.task != Chat::Task::merging) return;
  state.enter(Phase::save);
  save_weights(model_, chat.largest_shard);
}

}  // namespace memplan
