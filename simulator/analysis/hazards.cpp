#include "simulator/analysis/hazards.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model_specs/hardware/overheads.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/data/collator.hpp"
#include "simulator/strategies/tuned_model.hpp"

namespace memplan {
namespace {

Bytes ram_or_usual(const Cluster& cluster) {
  return cluster.host_memory.value_or(from_gib(assumed("usual_host_memory")));
}

bool is_near(Count amount, Count limit, double share) {
  return static_cast<double>(amount) > share * static_cast<double>(limit);
}

std::string expansion(const Cluster& cluster) {
  return allocator_variable(cluster.device.platform) + "=expandable_segments:True";
}

// With fixed segments, a long run of uneven batches can waste more than any one batch does.
std::string fragmentation(const Report& report) {
  const Cluster& cluster = report.scenario.cluster;
  if (report.data && report.data->fragmentation && report.data->fragmentation->fails) {
    const Fragmentation& run = *report.data->fragmentation;
    return fmt::format(
        "{} of the real batches, which each fit, fail one after another as the free memory breaks up; {} {}",
        run.batches, expansion(cluster),
        run.is_cured_by_expansion ? "cures that" : "does not cure that, so leave more room");
  }
  if (cluster.allocator.expandable_segments) return "";
  if (report.verdict == Verdict::tight && report.headroom() > cluster.margin) {
    return "the tensors fit, but fixed segments can waste enough to fail at this length or a shorter one; set " +
           expansion(cluster);
  }
  if (report.verdict != Verdict::fits) return "";
  const bool is_near_limit =
      report.max_tokens < report.tokens_searched
          ? is_near(report.scenario.longest_sample(), report.max_tokens, assumed("erratic_share_of_limit"))
          : report.peak.reserved > cluster.capacity() - cluster.margin;
  return is_near_limit ? "this near the limit, a long run of uneven batches can break up the free memory; set " +
                             expansion(cluster)
                       : "";
}

std::string overflow(const Report& report) {
  if (!overflows_partition(report.scenario)) return "";
  return fmt::format(
      "a rank's flat partition has {} elements, and this optimizer's kernels count to 2^31: expect an illegal memory "
      "access, NaN or skipped updates; use more ranks, or ZeRO-3 with {} 1e9",
      largest_partition(report.scenario), report.scenario.key_of(Setting::sub_group));
}

std::string position_ids(const Report& report) {
  if (!misreads_position_ids(report.scenario)) return "";
  return "with these versions, fa2 reads past the end of a Qwen3.5 batch of one unpadded sample, which is an illegal "
         "memory access; " +
         report.scenario.trainer->advice(Advice::on_misread_positions);
}

std::string loose_experts(const Report& report) {
  const Scenario& scenario = report.scenario;
  const Behaviour& behaviour = scenario.stack.behaviour;
  const bool is_unlisted = std::ranges::count(scenario.warnings, "family_assumed", &Warning::id) > 0;
  const bool is_listed_later = !scenario.job.recipe.marks_experts_as_leaves && !behaviour.lists_experts_as_leaves &&
                               behaviour.experts == ExpertsAre::looped_over_modules;
  if (!scenario.model.experts() || scenario.job.zero_stage() < 3 || !(is_unlisted || is_listed_later)) return "";
  return "ZeRO-3 may not know this model's expert blocks as leaf modules, and then hangs once ranks route differently; "
         "upgrade " +
         scenario.trainer->name() + ", or use ZeRO-2";
}

std::string pending_gradients(const Report& report) {
  const Job& job = report.scenario.job;
  if (job.zero_stage() < 3 || !job.checkpoints || !report.scenario.stack.behaviour.stage3_miscounts_gradients) {
    return "";
  }
  return "DeepSpeed 0.16.0 to 0.16.7 miscount pending gradients under checkpointing, and can need more than is shown "
         "here; use 0.16.8 or later";
}

std::string gathered_save(const Report& report) {
  const Job& job = report.scenario.job;
  const bool fills_ram = is_near(report.host.peak, ram_or_usual(report.scenario.cluster), assumed("nearly_full_share"));
  if (job.zero_stage() < 3 || !job.deepspeed() || !job.deepspeed()->gathers_at_save ||
      report.host.phase != Phase::save || !fills_ram) {
    return "";
  }
  return "RAM peaks when rank 0 gathers the weights to save them; turn " +
         report.scenario.key_of(Setting::gathered_save) + " off, and run zero_to_fp32.py afterwards";
}

std::string host_pressure(const Report& report) {
  const std::optional<Bytes>& ram = report.scenario.cluster.host_memory;
  if (report.host.peak > ram.value_or(report.host.peak) ||
      !is_near(report.host.peak, ram_or_usual(report.scenario.cluster), assumed("nearly_full_share"))) {
    return "";
  }
  return fmt::format(
      "each node needs {:.0f} GiB of RAM, {}; past its limit or the container's, a rank dies with exit code -9",
      in_gib(report.host.peak), ram ? "which is nearly all that it has" : "and --host-memory was not given");
}

std::string ascend_pressure(const Report& report) {
  const Cluster& cluster = report.scenario.cluster;
  if (cluster.device.platform != Platform::ascend || report.failure ||
      !is_near(report.peak.reserved, cluster.capacity(), assumed("nearly_full_share"))) {
    return "";
  }
  return "the cache fills the NPU, so expect EL0004 lines as it is released and taken again; shorten " +
         report.scenario.key_of(Setting::cutoff) +
         (cluster.allocator.expandable_segments ? "" : ", or set " + expansion(cluster));
}

std::string whole_loading(const Report& report) {
  const Fsdp* fsdp = report.scenario.job.fsdp();
  const Phase phase = report.failure ? report.failure->request.phase : report.peak.phase;
  if (!fsdp || fsdp->loads_on_host || report.scenario.job.recipe.loads_on_host ||
      (phase != Phase::setup && report.peak.phase != Phase::setup)) {
    return "";
  }
  return fmt::format(
      "{} puts the whole model on each device before FSDP shards it; launch with an accelerate config that has {}: "
      "true",
      report.scenario.trainer->name(), report.scenario.key_of(Setting::fsdp_host_loading));
}

std::string quadratic_sdpa(const Report& report) {
  const Scenario& scenario = report.scenario;
  if (!sdpa_turns_quadratic(scenario) || scenario.job.separates_packed || scenario.model.masks.is_always_made) {
    return "";
  }
  return "in a batch without padding, SDPA has only its quadratic kernel for this model's grouped heads on this device "
         "and dtype; that is counted here, and fa2 or bf16 on a newer card avoids it";
}

}  // namespace

Count largest_partition(const Scenario& scenario) {
  const DeepSpeed* config = scenario.job.deepspeed();
  if (!config || config->stage == 0 || config->optimizer_offload) return 0;
  Recording unused;
  const Runtime state(unused, scenario.cluster.device, scenario.stack.behaviour);
  const TunedModel model(scenario);
  Count largest = 0;
  for (const Parameters& group : model.optimizer_groups()) {
    largest = std::max(largest, ceil_div(numel_of(group), scenario.data_ranks()));
  }
  return config->stage == 3 && config->sub_group > 0 ? std::min(largest, config->sub_group) : largest;
}

bool overflows_partition(const Scenario& scenario) {
  const Job& job = scenario.job;
  const Behaviour& behaviour = scenario.stack.behaviour;
  if (!job.deepspeed() || scenario.cluster.device.platform != Platform::cuda) return false;

  const bool counts_in_32_bits = job.deepspeed()->names_optimizer
                                     ? behaviour.fused_adam_indexes_in_32_bits
                                     : is_bitsandbytes(job.optimizer) || behaviour.adamw_indexes_in_32_bits;
  return counts_in_32_bits && largest_partition(scenario) > kMost32BitElements;
}

bool misreads_position_ids(const Scenario& scenario) {
  const Job& job = scenario.job;
  return scenario.stack.behaviour.flash_misreads_3d_positions && scenario.model.family->passes_3d_positions &&
         !job.recipe.flattens_3d_positions && job.attention == Attention::flash && !job.is<Chat>() &&
         std::min(job.batch, job.eval_batch.value_or(job.batch)) == 1;
}

void warn_of_hazards(Report& report) {
  constexpr std::array<std::pair<const char*, std::string (*)(const Report&)>, 10> kHazards = {{
      {"int32_overflow", overflow},
      {"qwen3_5_fa2_position_ids", position_ids},
      {"zero3_experts_not_leaf", loose_experts},
      {"zero3_pending_gradients", pending_gradients},
      {"save_gathers_on_host", gathered_save},
      {"host_memory_pressure", host_pressure},
      {"ascend_memory_pressure", ascend_pressure},
      {"fsdp_loads_whole_model", whole_loading},
      {"sdpa_quadratic", quadratic_sdpa},
      {"fragmentation_risk", fragmentation},
  }};
  for (const auto& [id, describe] : kHazards) {
    if (const std::string message = describe(report); !message.empty()) {
      report.scenario.warnings.push_back({id, message});
    }
  }
}

}  // namespace memplan
