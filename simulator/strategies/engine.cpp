#include "simulator/strategies/engine.hpp"

#include "simulator/strategies/fsdp/versions.hpp"
#include "simulator/strategies/plain_engine.hpp"
#include "simulator/strategies/zero/stages.hpp"

namespace memplan {

std::unique_ptr<Engine> make_engine(const TunedModel& model, const Scenario& scenario, Count rank) {
  const Job& job = scenario.job;
  const Count ranks = scenario.data_ranks();
  if (job.fsdp) return (job.fsdp->version == 1 ? make_fsdp1 : make_fsdp2)(model, job, *job.fsdp, ranks);
  if (!job.deepspeed) return make_plain_engine(model, job, ranks);
  if (job.deepspeed->stage == 0 && job.half_precision == DType::bf16 &&
      scenario.stack.behaviour.stage0_shards_bf16_optimizer) {
    return make_sharded_zero0(model, job, *job.deepspeed, ranks);
  }
  switch (job.deepspeed->stage) {
    case 0: return make_zero0(model, job, *job.deepspeed);
    case 3: return make_zero3(model, job, *job.deepspeed, ranks);
    default: return make_zero1_or_2(model, job, *job.deepspeed, rank / job.ranks_per_model(), ranks);
  }
}

std::unique_ptr<Predictor> make_predictor(const TunedModel& model, const Job& job, Count ranks) {
  if (job.deepspeed && job.deepspeed->stage == 3 && !model.module().spec().quantization.packs()) {
    return make_zero3_predictor(model, job, *job.deepspeed, ranks);
  }
  if (job.fsdp) return (job.fsdp->version == 1 ? make_fsdp1 : make_fsdp2)(model, job, *job.fsdp, ranks);
  return make_plain_predictor(model, job);
}

}  // namespace memplan
