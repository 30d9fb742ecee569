// What the job's simulation adds to its log.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "planner/diagnosis/diagnosis.hpp"
#include "planner/diagnosis/request_match.hpp"
#include "planner/edits.hpp"
#include "planner/mending.hpp"
#include "planner/plan.hpp"
#include "simulator/analysis/check.hpp"
#include "simulator/analysis/known_failures.hpp"
#include "simulator/analysis/verdict.hpp"
#include "simulator/loops/training.hpp"

namespace memplan {
namespace {

using enum Confidence;

// Of the catalog's devices that can run the job, the one nearest in size.
Sources on_logged_device(const LogFacts& log, Request request, const SourcesReader& read_sources) {
  const std::optional<Bytes> total = log.message && log.message->total >= kGiB ? log.message->total : std::nullopt;
  if (total && !request.device_memory_gib) request.device_memory_gib = in_gib(*total);
  if (!request.device.empty()) return read_sources(request);
  std::vector<Device> devices = catalog_devices();
  std::erase_if(devices, [&](const Device& device) { return device.platform != log.platform(); });
  const Bytes wanted = from_gib(request.device_memory_gib.value_or(80));
  std::ranges::stable_sort(devices, {}, [&](const Device& device) { return std::abs(device.total - wanted); });
  request.device = devices.front().name;
  Sources sources = read_sources(request);
  for (Device device : devices) {
    Sources other = sources;
    if (request.device_memory_gib) std::tie(device.total, device.total_is_assumed) = std::pair(wanted, false);
    other.hardware.set_device(device);
    if (runs(other)) return other;
  }
  return sources;
}

void conclude(Diagnosis& diagnosis, Cause cause, Confidence confidence, const std::string& reason, Platform platform,
              const Scenario& scenario) {
  if (cause != diagnosis.cause) {
    diagnosis.evidence.erase(diagnosis.evidence.begin());
    diagnosis.advice = {remedy_for(cause, platform, *scenario.trainer)};
  }
  diagnosis.confidence = cause == diagnosis.cause ? std::max(confidence, diagnosis.confidence) : confidence;
  diagnosis.cause = cause;
  diagnosis.evidence.insert(diagnosis.evidence.begin(), reason);
}

void weigh_illegal_access(const LogFacts& log, const Scenario& scenario, bool knows_ranks, Diagnosis& diagnosis) {
  const Count elements = largest_partition(scenario);
  const std::string partition =
      fmt::format("the flat partition of each of {} ranks has {} elements", scenario.cluster.ranks, elements);
  if (misreads_position_ids(scenario)) {
    conclude(diagnosis, Cause::not_memory, likely, "with these versions, fa2 misreads this model's position ids",
             Platform::cuda, scenario);
  } else if (elements > kMost32BitElements && diagnosis.steps_done.value_or(0) == 0 &&
             (log.has(Sign::in_optimizer) || overflows_partition(scenario))) {
    conclude(diagnosis, Cause::int32_overflow, likely, partition + ", which is past 2^31", Platform::cuda, scenario);
  } else if (diagnosis.cause == Cause::int32_overflow && (knows_ranks || elements == 0)) {
    conclude(diagnosis, Cause::not_memory, possible,
             "an illegal access in the optimizer, but " + partition + ", which is within 2^31", Platform::cuda,
             scenario);
  }
}

// A job can have no safe length only for what the allocator may waste. The model's states are then not to blame.
bool runs_short_samples(const Report& report) {
  if (report.max_tokens > 0) return true;
  const Scenario& scenario = report.scenario;
  return std::ranges::none_of(worst_workloads(scenario, 1), [&](const Workload& workload) {
    const Recording recording = record_training(scenario, workload);
    return replay_on_device(recording, scenario.cluster.allocator, room_on_device(scenario.cluster))
        .failure.has_value();
  });
}

// A length is proved if the size and the bytes alive both agree, or if one large tensor alone has that size.
void weigh_request(const LogFacts& log, const Report& report, Diagnosis& diagnosis) {
  const Scenario& scenario = report.scenario;
  const std::optional<RequestMatch> match = match_request(log, scenario);
  if (!match || !(match->agrees_on_allocated || match->role == Role::logits)) {
    if (log.message) {
      diagnosis.evidence.emplace_back("no one tensor of this job matches the request; check --devices and --stack");
    }
    return;
  }
  diagnosis.tensor = match->tensor;
  diagnosis.tokens = match->tokens;
  const std::string reason = fmt::format(
      "the request is {}{}; the simulation has {:.2f} GiB allocated before it", match->tensor,
      match->tokens ? fmt::format(", for a batch of {} ± {} tokens", *match->tokens, match->tokens_within) : "",
      in_gib(match->allocated));
  const bool is_settled = diagnosis.cause == Cause::other_process ||
                          (diagnosis.cause == Cause::fragmentation && match->phase != Phase::eval);
  const bool follows_batch = match->phase == Phase::forward || match->phase == Phase::backward;
  if (is_settled || (!match->tokens && follows_batch && runs_short_samples(report))) {
    return diagnosis.evidence.push_back(reason);
  }
  const bool has_run = diagnosis.steps_done.value_or(0) > 1;
  const Cause cause = match->phase == Phase::eval                                ? Cause::eval_batch
                      : match->tokens && (has_run || runs_short_samples(report)) ? Cause::long_sample
                                                                                 : Cause::model_states;
  conclude(diagnosis, cause, match->agrees_on_allocated ? certain : likely, reason, log.platform(), scenario);
}

void weigh_verdict(const LogFacts& log, const Report& report, Diagnosis& diagnosis) {
  const Cluster& cluster = report.scenario.cluster;
  const std::string need =
      fmt::format("the job's worst batch needs {:.1f} GiB of {:.1f} GiB on each of {} devices, simulated as {}",
                  in_gib(report.peak.allocated), in_gib(cluster.capacity()), cluster.ranks, cluster.device.name);
  if (!report.failure || diagnosis.confidence > possible) return diagnosis.evidence.push_back(need);
  const bool fits_none = diagnosis.steps_done.value_or(0) <= 1 && !runs_short_samples(report);
  const Cause cause = report.failure->request.phase == Phase::eval ? Cause::eval_batch
                      : fits_none                                  ? Cause::model_states
                                                                   : Cause::long_sample;
  conclude(diagnosis, cause, fits_none ? likely : possible, need + (fits_none ? ", and no length fits" : ""),
           log.platform(), report.scenario);
}

void add_fix(const Sources& sources, const Report& report, Diagnosis& diagnosis) {
  const Job& job = report.scenario.job;
  std::vector<std::string> advice;
  if (const std::optional<Plan> plan =
          job.is<Chat>() ? std::nullopt : best_plan(sources, sources, {.goal = Goal::change})) {
    diagnosis.changes = plan->changes;
    std::vector<std::string> edits;
    for (const Change& change : plan->changes) {
      edits.push_back(change.key + (change.after == "null" ? " removed" : "=" + change.after));
    }
    for (const auto& [name, value] : plan->sources.environment) {
      if (!sources.environment.contains(name)) edits.push_back(fmt::format("{}={}", name, value));
    }
    if (!edits.empty()) {
      advice.push_back(
          fmt::format("the smallest fix that trains the same: {}; `memplan plan --goal change --out DIR` writes it",
                      fmt::join(edits, ", ")));
    }
  }
  if (report.max_tokens > 0 && report.max_tokens < job.cutoff && diagnosis.cause != Cause::model_states) {
    advice.push_back(fmt::format("{}={} fits as the job is, and cuts longer samples",
                                 report.scenario.key_of(Setting::cutoff), report.max_tokens));
  }
  if (diagnosis.cause == Cause::long_sample && !advice.empty()) diagnosis.advice.clear();
  diagnosis.advice.insert(diagnosis.advice.end(), advice.begin(), advice.end());
}

}  // namespace

Diagnosis diagnose(const LogFacts& log, Request request, const SourcesReader& read_sources) {
  if (!request.knows_devices() && log.ranks >= 1 && log.ranks <= kMostRanks) {
    request.devices = log.ranks.value_or(1);
    request.counts_devices = true;
  }
  const bool knows_ranks = request.knows_devices() || !request.accelerate.empty();
  const bool knows_size =
      !request.device.empty() || request.device_memory_gib || (log.message && log.message->total >= kGiB);
  Sources sources = on_logged_device(log, request, read_sources);
  // A job that has run was not on versions on which it cannot.
  if (sources.stack.origin == Stack::Origin::fresh_install && !log.has(Sign::illegal_access)) {
    sources = on_working_versions(sources, Pins({}, resolve(sources))).value_or(sources);
  }
  Diagnosis diagnosis = diagnose(log, *sources.trainer);
  const Report report = check(resolve(sources), {.finds_holders = false});

  diagnosis.job = report.scenario;
  if (log.has(Sign::illegal_access) && !log.has(Sign::allocator_full)) {
    weigh_illegal_access(log, report.scenario, knows_ranks, diagnosis);
  } else if (diagnosis.cause == Cause::host_memory) {
    diagnosis.evidence.push_back(fmt::format("the job needs {:.1f} GiB of RAM on each node", in_gib(report.host.peak)));
    if (report.verdict == Verdict::host_oom && knows_size) add_fix(sources, report, diagnosis);
  } else if (diagnosis.cause != Cause::not_memory &&
             (log.has(Sign::allocator_full) || log.has(Sign::driver_full) || log.has(Sign::npu_driver_full))) {
    weigh_request(log, report, diagnosis);
    if (knows_size) weigh_verdict(log, report, diagnosis);
    if (knows_size && diagnosis.cause != Cause::other_process) add_fix(sources, report, diagnosis);
    if (!knows_size) {
      diagnosis.advice.emplace_back("the log does not give the device's size; --device adds the smallest fix");
    }
  }
  if (!knows_ranks) diagnosis.evidence.emplace_back("the job was taken to run on one device; --devices says otherwise");
  for (const Warning& warning : report.scenario.warnings) {
    if (warning.id == "quantization_inactive" || warning.id == "eval_batch_default" ||
        warning.id == "zero3_pending_gradients") {
      diagnosis.evidence.push_back(warning.message);
    }
  }
  return diagnosis;
}

}  // namespace memplan
