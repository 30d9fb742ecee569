#include "simulator/strategies/engine.hpp"

#include <cmath>
#include <stdexcept>

#include "simulator/strategies/fsdp/versions.hpp"
#include "simulator/strategies/plain_engine.hpp"
#include "simulator/strategies/zero/stages.hpp"

namespace memplan {

namespace {

// deepspeed/runtime/engine.py, DeepSpeedEngine._configure_optimizer.
std::unique_ptr<Engine> make_deepspeed(const TunedModel& model, const Scenario& scenario, const DeepSpeed& config,
                                       Count rank) {
  const Job& job = scenario.job;
  const Count ranks = scenario.replicas();
  if (config.stage == 3) return make_zero3(model, job, config, ranks);
  if (config.stage > 0) return make_zero1_or_2(model, job, config, rank / job.ranks_per_model(), ranks);
  const bool is_sharded = job.half_precision == DType::bf16 && scenario.stack.behaviour.stage0_shards_bf16_optimizer;
  return is_sharded ? make_sharded_zero0(model, job, config, ranks) : make_zero0(model, job, config);
}

}  // namespace

std::unique_ptr<Engine> make_engine(const TunedModel& model, const Scenario& scenario, Count rank) {
  const Job& job = scenario.job;
  const Count ranks = scenario.replicas();
  const Overloaded cases{
      [&](const DataParallel&) { return make_plain_engine(model, job, ranks); },
      [&](const DeepSpeed& config) { return make_deepspeed(model, scenario, config, rank); },
      [&](const Fsdp& config) { return (config.version == 1 ? make_fsdp1 : make_fsdp2)(model, job, config, ranks); },
      [](const Megatron&) -> std::unique_ptr<Engine> { throw std::logic_error("Megatron has a loop of its own"); }};
  return std::visit(cases, job.parallelism);
}

std::unique_ptr<Predictor> make_predictor(const TunedModel& model, const Job& job, Count ranks) {
  if (job.deepspeed() && job.deepspeed()->stage == 3 && !model.module().spec().quantization.packs()) {
    return make_zero3_predictor(model, job, *job.deepspeed(), ranks);
  }
  if (job.fsdp() && job.recipe.fsdp_shards_reference) {
    return (job.fsdp()->version == 1 ? make_fsdp1 : make_fsdp2)(model, job, *job.fsdp(), ranks);
  }
  return make_plain_predictor(model, job);
}

}  // namespace memplan
