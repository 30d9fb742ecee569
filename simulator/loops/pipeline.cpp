// A stage runs some forward passes ahead, then one forward and one backward in turn, and then the backward passes that
// are left. The earlier the stage, the further ahead it runs, and the more activations it holds. With several chunks,
// each takes its turn for as many micro-batches as there are stages.

#include "simulator/loops/pipeline.hpp"

#include <algorithm>

#include "simulator/data/batches.hpp"

namespace memplan {

Pipeline::Pipeline(const Scenario& scenario, const Workload& workload, const RecordingOptions& options)
    : scenario_(scenario),
      layout_(scenario.job.megatron()->layout),
      workload_(workload),
      options_(options),
      index_(stage_of(workload.rank, scenario)),
      stage_(scenario, index_, workload.routes_unevenly),
      in_flight_(layout_.chunks) {}

Count Pipeline::chunk_of(Count turn) const { return turn / layout_.pipeline % layout_.chunks; }

// Mirrors forward_step, and then deallocate_output_tensor.
Pipeline::InFlight Pipeline::forward(Count chunk, const BatchShape& shape) const {
  runtime().enter(runtime().training ? Phase::forward : Phase::eval);
  const TunedModel& model = stage_.chunk(chunk);
  const ModelSpec& spec = model.module().spec();
  BatchShape own = shape;
  own.length = ceil_div(own.length, layout_.context);
  own.padding /= layout_.context;
  own.has_position_ids = false;
  if (!spec.vision) own.images = own.frames = {};
  Batch batch = make_batch(own, scenario_);
  if (!spec.share.has_embedding) {
    batch.received = empty(
        "received", {batch.shape.samples, batch.shape.length / spec.share.sequence, spec.hidden_size}, spec.dtype);
    batch.received.set_requires_grad();
    runtime().spend(&Work::hidden_link_bytes, 2 * batch.received.bytes());
  }
  const Count masked = scenario_.job.megatron()->makes_square_mask ? shape.samples * shape.length * shape.length : 0;
  const Tensor mask = empty("attention_mask", Shape{masked}, DType::int8);
  const Tensor output = model(batch).loss;
  if (!spec.share.has_head && output.impl().get() != batch.received.impl().get()) {
    output.drop_data();  // once it is sent
  }
  return {batch.received, output, mask};
}

// Mirrors backward_step, for the chunk's oldest micro-batch.
void Pipeline::backward(Count chunk) {
  runtime().enter(Phase::backward);
  const InFlight oldest = std::move(in_flight_[chunk].front());
  in_flight_[chunk].pop_front();
  if (oldest.output.impl()->grad_fn) stage_.backward(chunk, oldest.output, empty_like("received", oldest.output));
}

// Mirrors forward_backward_pipelining_without_interleaving, or with several chunks
// forward_backward_pipelining_with_interleaving.
bool Pipeline::run_step(Count micro_batches) {
  runtime().recording.begin_part(Phase::forward, true);
  const Count turns = micro_batches * layout_.chunks;
  const Count later_stages = layout_.pipeline - index_ - 1;
  const Count ahead =
      std::min(turns, layout_.chunks == 1 ? later_stages : 2 * later_stages + (layout_.chunks - 1) * layout_.pipeline);
  for (Count turn = 0; turn < turns + ahead; ++turn) {
    if (turn < turns) in_flight_[chunk_of(turn)].push_back(forward(chunk_of(turn), workload_.train));
    if (!should_continue()) return false;
    if (turn >= ahead) backward(layout_.chunks - 1 - chunk_of(turn - ahead));
  }
  return true;
}

void Pipeline::train() {
  Runtime& state = runtime();
  const Count all = scenario_.job.accumulation;
  const Count settling =
      layout_.chunks == 1 ? layout_.pipeline - index_ + 1 : 3 * layout_.pipeline;  // then the turns repeat
  const Count simulated = options_.skips_repeats ? std::min(all, settling) : all;
  const auto step = [&] {
    state.enter(Phase::optimizer_step);
    stage_.step();
    state.record(Event::Kind::synchronize);
    state.record(Event::Kind::step_end);
  };
  if (!run_step(options_.skips_repeats && layout_.chunks == 1
                    ? 1
                    : std::min(simulated, options_.skips_repeats ? layout_.pipeline : all))) {
    return;
  }
  step();

  // The step lasts for its micro-batches, and for the bubble in which the pipeline fills and drains.
  state.work = {};
  if (!run_step(simulated)) return;
  const double bubble = static_cast<double>(layout_.pipeline - 1) / static_cast<double>(layout_.chunks);
  Pass passes{std::exchange(state.work, {}), (static_cast<double>(all) + bubble) / static_cast<double>(simulated)};
  stage_.spend_on_replicas();
  passes.work.hidden_link_bytes += std::exchange(state.work.hidden_link_bytes, 0) / passes.times;
  step();
  state.recording.step = {passes, {state.work}};

  if (workload_.eval) {
    const Scoped evaluating(state.training, false);
    const Scoped no_grad(state.grad_enabled, false);
    state.recording.begin_part(Phase::eval);
    for (Count chunk = 0; chunk < layout_.chunks; ++chunk) forward(chunk, *workload_.eval);
  }
  state.recording.begin_part(Phase::save);
  state.enter(Phase::save);
  stage_.save();
}

}  // namespace memplan
