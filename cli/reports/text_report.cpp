#include "cli/reports/text_report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "cli/reports/dataset_text.hpp"
#include "cli/reports/holders_text.hpp"
#include "cli/reports/job_summary.hpp"
#include "cli/reports/run_text.hpp"
#include "cli/reports/words.hpp"
#include "model_specs/hardware/speed_constants.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/loops/training.hpp"

namespace memplan {
namespace {

constexpr Bytes kLongestBar = 24;

std::string on_devices(const Report& report) {
  const Cluster& cluster = report.scenario.cluster;
  return fmt::format(
      "{} of {} on {}{}", gib(report.peak.allocated), gib(cluster.capacity()),
      cluster.ranks > 1
          ? fmt::format("{} of {} × ",
                        report.scenario.job.megatron() && report.ranks.size() > 1 ? "the fullest" : "each",
                        cluster.ranks)
          : "",
      cluster.device.name);
}

std::string headline(const Report& report) {
  const Cluster& cluster = report.scenario.cluster;
  switch (report.verdict) {
    case Verdict::fits: return line("Fits: needs {}", on_devices(report));
    case Verdict::tight:
      if (std::ranges::count(report.scenario.hazards, Severity::tight, &Hazard::severity) > 0) {
        return line("Tight: needs {}, and may fail as the warnings say", on_devices(report));
      }
      if (report.run && report.run->fails_at) {
        return line("Tight: needs {}, and a long run can break up the memory that is left", on_devices(report));
      }
      if (report.data) {
        return line("Tight: needs {}, which leaves no room for error or for another order of the samples",
                    on_devices(report));
      }
      return line("Tight: needs {}", on_devices(report)) +
             line("With what the allocator may waste, that becomes {}; a safe job leaves {} free", gib(report.need),
                  gib(cluster.margin));
    case Verdict::crash: return line("Crashes, though the memory holds: needs {}", on_devices(report));
    case Verdict::host_oom:
      return line("Does not fit: needs {} of each node's {} of RAM{}, in {}", gib(report.host.peak),
                  gib(cluster.host_memory.value_or(0)),
                  cluster.host_memory_is_assumed ? " (assumed; --host-memory gives yours)" : "",
                  in_words(report.host.phase)) +
             line("On the device it needs {}", on_devices(report));
    case Verdict::oom: break;
  }
  return line(
      "Does not fit: needs {}{}", on_devices(report),
      report.peak.allocated <= cluster.capacity() ? ", but the free memory is in pieces that are too small" : "");
}

std::string reason(const Report& report) {
  const Scenario& scenario = report.scenario;
  std::string text = line("Peaks in {}", in_words(report.peak.phase));
  if (const std::optional<Failure>& failure = report.failure) {
    text = line("Fails in {}, asking for {:.2f} GiB: {}", in_words(failure->request.phase),
                in_gib(failure->request.tried), failure->tensor);
  }
  for (const Hazard& hazard : scenario.hazards) {
    if (hazard.severity == Severity::crash && report.verdict == Verdict::crash) {
      text = line("Cause: {}", hazard.message);
    }
  }
  text += dataset_as_text(report);
  if (scenario.job.only_merges()) return text;
  if (report.max_tokens == 0) return text + line("No sample is short enough to fit safely");
  if (scenario.job.is<Chat>()) {
    return text + line("Conversations of up to {} tokens are safe{} (this one has {})", grouped(report.max_tokens),
                       report.max_tokens == report.tokens_searched ? "; longer ones were not tried" : "",
                       grouped(scenario.tokens.value_or(scenario.job.cutoff)));
  }
  if (scenario.job.packs && report.verdict == Verdict::fits && report.max_tokens < scenario.job.cutoff) {
    return text +
           line("Packed rows of this length are safe. Other lengths can take an attention mask, and are safe up to {}",
                grouped(report.max_tokens));
  }
  return text + line("Samples of up to {} tokens are safe{} ({})", grouped(report.max_tokens),
                     report.max_tokens == report.tokens_searched ? "; longer ones were not tried" : "",
                     scenario.tokens ? "these have " + grouped(*scenario.tokens)
                                     : scenario.key_of(Setting::cutoff) + " is " + grouped(scenario.job.cutoff));
}

std::string breakdown(const RoleBytes& bytes) {
  std::array<std::size_t, kRoleCount> roles{};
  std::iota(roles.begin(), roles.end(), 0);
  std::ranges::stable_sort(roles, std::greater(), [&](std::size_t role) { return bytes[role]; });
  const Bytes largest = bytes[roles.front()];
  std::string text;
  for (const std::size_t role : roles) {
    if (bytes[role] == 0 || (bytes[role] < kGiB / 20 && bytes[role] < largest)) break;
    std::string bar;
    for (Bytes i = ceil_div(bytes[role], ceil_div(largest, kLongestBar)); i > 0; --i) bar += "█";
    text += line("  {:18}{:>11}  {}", in_words(static_cast<Role>(role)), gib(bytes[role]), bar);
  }
  return text;
}

std::string ranks(const Report& report) {
  const Scenario& scenario = report.scenario;
  if (report.ranks.size() == 1) return "";
  std::string text;
  for (const RankPeak& peak : report.ranks) {
    const std::string name = scenario.job.megatron()
                                 ? fmt::format("stage {}, from rank {}", stage_of(peak.rank, scenario), peak.rank)
                                 : fmt::format("rank {}", peak.rank);
    text += line("  {:26}{:>11}  in {}{}", name, gib(peak.allocated), in_words(peak.phase),
                 peak.rank == report.peak.rank ? "  ← the fullest" : "");
  }
  return line("The devices differ in what they need, and these need the most:") + text + '\n';
}

const char* origin_in_words(const Stack& stack) {
  switch (stack.origin) {
    case Stack::Origin::installed: return "as installed here";
    case Stack::Origin::named: return "as you named them, with versions that go with those";
    case Stack::Origin::fresh_install: break;
  }
  return stack.known.empty() ? "assumed; --stack names yours"
                             : "assumed, apart from those that you named or the plan pins";
}

std::string facts(const Report& report) {
  const Scenario& scenario = report.scenario;
  const Cluster& cluster = scenario.cluster;
  std::vector<std::string> versions;
  for (const std::string& name : std::vector<std::string>{scenario.trainer->package(), "transformers", "torch",
                                                          "deepspeed", "peft", "accelerate"}) {
    versions.push_back(fmt::format("{} {}", name, scenario.stack.versions.at(name)));
  }
  if (versions[0] == versions[1]) versions.erase(versions.begin());  // The trainer may be transformers itself.
  if (cluster.device.platform == Platform::ascend) {
    versions.push_back("torch_npu " + scenario.stack.versions.at("torch_npu"));
  }
  return line("host:   {} of RAM{} on each node{}", gib(report.host.peak),
              report.host.nvme > 0 ? fmt::format(" and {} of NVMe", gib(report.host.nvme)) : "",
              fmt::format(", which {} {}", cluster.host_memory_is_assumed ? "is assumed to have" : "has",
                          gib(cluster.host_memory.value_or(0)))) +
         line("device: {} in all, of which the driver and the communication buffers take {}", gib(cluster.device.total),
              gib(cluster.overhead)) +
         line("model:  {}, from {}; {} parameters, {} trained", scenario.model.name,
              scenario.model.source == "catalog" ? "the catalog" : scenario.model.source,
              grouped(report.total_parameters), grouped(report.trainable_parameters)) +
         line("stack:  {} ({})", fmt::join(versions, ", "), origin_in_words(scenario.stack)) +
         (scenario.assumed.empty() ? ""
                                   : line("unset:  {}, which take their defaults", fmt::join(scenario.assumed, ", ")));
}

std::string speed(const Report& report) {
  if (!report.speed) return "";
  const std::vector<std::string>& unmeasured = report.speed->unmeasured;
  return line(
             "speed:  about {} tokens/s, {} s a step; on nine published runs in ten, this estimate is off by at most "
             "{:.0f}%",
             roughly(report.speed->tokens_per_second), roughly(report.speed->step_seconds),
             100 * speed_fit().error_p90) +
         (unmeasured.empty()
              ? ""
              : line("        it may be further off here, since none of them has {}", fmt::join(unmeasured, ", ")));
}

}  // namespace

std::string answer_as_text(const Report& report) { return headline(report) + reason(report); }

std::string facts_as_text(const Report& report) {
  return speed(report) + facts(report) + warnings_as_text(report.scenario);
}

std::string shortfall_as_text(const Report& report) {
  return headline(report) + '\n' + breakdown(report.peak.by_role) + '\n' + warnings_as_text(report.scenario);
}

std::string report_as_text(const Report& report) { return job_as_text(report.scenario) + findings_as_text(report); }

std::string findings_as_text(const Report& report) {
  const std::string run = run_as_text(report);
  return answer_as_text(report) + '\n' + breakdown(report.peak.by_role) + '\n' + holders_as_text(report.peak.holders) +
         ranks(report) + (run.empty() ? "" : run + '\n') + facts_as_text(report) +
         (report.verdict == Verdict::fits || report.scenario.job.is<Chat>()
              ? ""
              : "hint: `memplan plan` finds settings that run and fit\n");
}

std::string models_as_text(const std::vector<ModelSpec>& models) {
  std::string text = line("{:30}{:16}{:>11}{:>7}{:>8}{:>12}{:>10}", "model", "family", "parameters", "layers", "hidden",
                          "vocabulary", "context");
  for (const ModelSpec& model : models) {
    text += line("{:30}{:16}{:10.2f}B{:7}{:8}{:12}{:10}", model.name, model.family->type,
                 static_cast<double>(count_parameters(model)) / 1e9, model.depth(), model.hidden_size, model.vocabulary,
                 model.context_length);
  }
  return text;
}

std::string devices_as_text(const std::vector<Device>& devices) {
  std::string text = line("{:19}{:>7}   {:6}{:5}{:15}{}", "device", "GiB", "bf16", "fa2", "node", "note");
  for (const Device& device : devices) {
    std::string row = fmt::format(
        "{:19}{:7.2f}{:3}{:6}{:5}{:15}{}", device.name, in_gib(device.total), device.total_is_assumed ? "*" : "",
        device.has_bf16 ? "yes" : "no", device.has_flash_attention ? "yes" : "no",
        fmt::format("{}, {:.0f} GiB", device.node.devices, in_gib(device.node.memory)), device.note);
    text += row.erase(row.find_last_not_of(' ') + 1) + '\n';
  }
  return text +
         "\nGiB is the total that PyTorch reports. * marks a total that is assumed.\nThe node is the usual server, "
         "with its devices and RAM; --nodes and --host-memory give yours.\n";
}

}  // namespace memplan
