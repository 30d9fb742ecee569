#include "planner/edits.hpp"

#include <algorithm>

#include "model_specs/job/request.hpp"
#include "model_specs/job/trainer.hpp"

namespace memplan {
namespace {

bool is_deepspeed(const Sharding& sharding) {
  return sharding.fsdp_version == 0 && sharding.stage != Sharding::kNoDeepSpeed;
}

}  // namespace

Sharding sharding_of(const Job& job) {
  if (const Fsdp* fsdp = job.fsdp()) {
    const bool is_usual =
        fsdp->loads_on_host && fsdp->wrapping == Fsdp::Wrapping::by_layer && !fsdp->is_hybrid && fsdp->group > 1;
    return {.stage = fsdp->reshards_after_forward ? 3 : 2,
            .offloads_optimizer = fsdp->offloads,
            .offloads_parameters = fsdp->offloads,
            .fsdp_version = fsdp->version,
            .is_as_given = !is_usual};
  }
  if (!job.deepspeed()) return {};
  const Offload& optimizer = job.deepspeed()->optimizer_offload;
  const Offload& parameters = job.deepspeed()->parameter_offload;
  return {.stage = job.deepspeed()->stage,
          .offloads_optimizer = bool{optimizer},
          .offloads_parameters = bool{parameters},
          .pins_memory = optimizer ? optimizer.pins_memory : !parameters || parameters.pins_memory,
          .uses_nvme = optimizer.to_nvme() || parameters.to_nvme()};
}

Recompute recompute_of(const Job& job) {
  if (!job.checkpoints) return Recompute::off;
  return job.checkpointing == Checkpointing::offloaded || job.activation_offload ? Recompute::offloaded : Recompute::on;
}

bool keeps_as_many_weights(const Sharding& a, const Sharding& b) {
  if (!is_deepspeed(a) || !is_deepspeed(b)) return a == b;
  return a.stage < 3 || (b.stage == 3 && a.offloads_parameters <= b.offloads_parameters);
}

bool adds_as_much_to_passes(const Sharding& a, const Sharding& b) {
  if (!is_deepspeed(a) || !is_deepspeed(b)) return a == b;
  return a.stage >= b.stage && a.offloads_optimizer >= b.offloads_optimizer &&
         a.offloads_parameters >= b.offloads_parameters;
}

bool runs(const Sources& sources) try {
  resolve(sources);
  return true;
} catch (const InputError&) {
  return false;
}

Sources on_devices(const Sources& sources, Count ranks) {
  const Cluster& cluster = sources.hardware;
  const Count per_node =
      cluster.nodes > 1 ? cluster.ranks_per_node() : std::max(cluster.ranks, cluster.device.node.devices);
  return edited(sources, {.devices = Settings::Devices{ranks, ceil_div(ranks, per_node)}});
}

void expand_segments(Sources& sources) {
  if (!resolve(sources).cluster.may_expand_segments) return;
  sources.environment.emplace(allocator_variable(sources.hardware.device.platform), "expandable_segments:True");
}

}  // namespace memplan
