#include "simulator/analysis/speed.hpp"

#include "simulator/analysis/step_time.hpp"
#include "simulator/loops/training.hpp"

namespace memplan {

namespace {

std::vector<std::string> unmeasured_traits(const Scenario& scenario) {
  std::vector<std::string> traits = speed_traits(scenario);
  for (const std::string& measured : speed_fit().measured_traits) std::erase(traits, measured);
  return traits;
}

}  // namespace

Speed estimate_speed(const StepWork& step, const Scenario& scenario) {
  const double seconds = step_seconds(step, scenario.cluster, speed_fit().constants);
  return {seconds, tokens_per_step(scenario) / seconds, unmeasured_traits(scenario)};
}

Speed simulate_speed(const Scenario& scenario) {
  Workload workload = timed_workload(scenario);
  Speed slowest;
  for (const Count rank : scenario.job.megatron() ? representative_ranks(scenario) : std::vector<Count>{0}) {
    workload.rank = rank;
    const Speed speed = estimate_speed(record_training(scenario, workload).step, scenario);
    if (speed.step_seconds > slowest.step_seconds) slowest = speed;
  }
  return slowest;
}

std::vector<std::string> unmeasured_differences(const Scenario& a, const Scenario& b) {
  std::vector<std::string> traits = unmeasured_traits(a);
  for (const std::string& trait : unmeasured_traits(b)) {
    if (std::erase(traits, trait) == 0) traits.push_back(trait);
  }
  return traits;
}

double tokens_per_step(const Scenario& scenario) {
  const Job& job = scenario.job;
  const Count samples = job.batch * job.accumulation * scenario.data_ranks() * (job.takes_pairs() ? 2 : 1);
  const double tokens = scenario.data && !job.packs ? scenario.data->train.mean_longest_of(1, job.cutoff)
                                                    : static_cast<double>(scenario.longest_sample());
  return static_cast<double>(samples) * tokens;
}

std::vector<std::string> speed_traits(const Scenario& scenario) {
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  const Cluster& cluster = scenario.cluster;
  const DeepSpeed zero = job.deepspeed() ? *job.deepspeed() : DeepSpeed();
  const Offload& offload = zero.optimizer_offload ? zero.optimizer_offload : zero.parameter_offload;
  std::vector<std::string> traits = {cluster.device.name};
  for (const auto& [applies, trait] : std::initializer_list<std::pair<bool, const char*>>{
           {cluster.ranks > 1 && !cluster.device.has_fast_link, "collectives over PCIe"},
           {cluster.nodes > 1, "several nodes"},
           {cluster.ranks > 1 && job.data_parallel(), "DDP"},
           {job.megatron() != nullptr, "Megatron"},
           {zero.tensor_ranks > 1, "AutoTP"},
           {job.fsdp() && job.fsdp()->version == 1, "FSDP 1"},
           {job.fsdp() && job.fsdp()->version == 2, "FSDP 2"},
           {job.fsdp() && job.fsdp()->offloads, "offload under FSDP"},
           {zero.stage == 1, "ZeRO-1"},
           {zero.stage == 2, "ZeRO-2"},
           {zero.stage == 3, "ZeRO-3"},
           {bool{zero.optimizer_offload}, "optimizer offload"},
           {bool{zero.parameter_offload}, "parameter offload"},
           {offload && cluster.device.platform == Platform::ascend, "offload on Ascend"},
           {offload && !offload.pins_memory, "unpinned offload"},
           {zero.optimizer_offload.to_nvme() || zero.parameter_offload.to_nvme(), "NVMe"},
           {job.checkpoints && job.checkpointing == Checkpointing::offloaded, "offloaded checkpoints"},
           {job.activation_offload.has_value(), "offloaded activations"},
           {job.sequence.ranks() > 1, "sequence parallelism"},
           {job.attention == Attention::eager, "eager attention"},
           {job.attention == Attention::sdpa, "SDPA"},
           {job.uses_liger, "Liger"},
           {!scenario.computes_in_16_bits(), "float32"},
           {!is_language_modelling(job.objective), "preference training"},
           {job.lora.is_dora, "DoRA"},
           {model.quantization.method == Quantization::Method::bnb4, "4-bit QLoRA"},
           {model.quantization.packs() && model.quantization.method != Quantization::Method::bnb4,
            "8-bit or pre-quantized weights"},
           {scenario.stacks_experts(), "stacked experts"},
           {model.experts() && !scenario.stacks_experts(), "experts that run in turn"},
           {model.delta_rule() != nullptr, "linear attention"},
           {model.vision.has_value(), "a vision tower"},
       }) {
    if (applies) traits.emplace_back(trait);
  }
  return traits;
}

}  // namespace memplan
