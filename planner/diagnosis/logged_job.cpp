#include "planner/diagnosis/logged_job.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "planner/edits.hpp"
#include "planner/mending.hpp"
#include "support/run_all.hpp"
#include "support/text.hpp"

namespace memplan {
namespace {

// The log may name a card that the catalog lacks, or a name that several have.
std::string named_device(const LogFacts& log) try {
  return log.device.empty() ? "" : catalog_device(log.device).name;
} catch (const InputError&) {
  return "";
}

// Without a name, it is the nearest in size of the catalog's devices that can run the job.
Sources on_device(const LogFacts& log, Request request, const SourcesReader& read_sources) {
  if (!request.device.empty()) return read_sources(request);
  std::vector<Device> devices = catalog_devices();
  std::erase_if(devices, [&](const Device& device) { return device.platform != log.platform(); });
  const Bytes wanted = from_gib(request.device_memory_gib.value_or(80));
  const Bytes card = log.message ? log.message->uncapped_total.value_or(wanted) : wanted;
  std::ranges::stable_sort(devices, {}, [&](const Device& device) { return std::abs(device.total - card); });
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

// Of two entries for a library, the later counts.
Request with_versions(Request request, const Versions& versions) {
  for (const auto& [library, version] : versions) request.stack.insert(0, fmt::format("{}={},", library, version));
  return request;
}

Sources on_logged_versions(const LogFacts& log, Request& request, const SourcesReader& read_sources,
                           std::vector<std::string>& notes) {
  if (!log.versions.empty() && std::ranges::count(split(request.stack, ','), "installed") == 0) {
    try {
      Sources sources = on_device(log, with_versions(request, log.versions), read_sources);
      resolve(sources);
      request = with_versions(request, log.versions);
      std::vector<std::string> taken;
      for (const auto& [library, version] : sources.stack.versions) {
        if (log.versions.contains(library) && log.versions.at(library) == version) {
          taken.push_back(fmt::format("{} {}", library, version));
        }
      }
      if (!taken.empty()) notes.push_back(fmt::format("simulated with the log's {}", fmt::join(taken, ", ")));
      return sources;
    } catch (const InputError& error) {
      notes.push_back(fmt::format("the log's versions were not used: {}", error.what()));
    }
  }
  return on_device(log, request, read_sources);
}

// One stack for each release of transformers that the job runs on, newest first.
std::vector<Sources> on_other_stacks(const LogFacts& log, const Request& request, const Sources& given,
                                     const SourcesReader& read_sources) {
  std::vector<Sources> others;
  for (const Versions& release : contemporary_releases()) {
    const std::string& version = release.at("transformers");
    if (version == given.stack.versions.at("transformers")) continue;
    try {
      Sources sources = on_device(log, with_versions(request, {{"transformers", version}}), read_sources);
      const bool conflicts = std::ranges::count(sources.warnings, "versions_conflict", &Warning::id) > 0;
      if (!conflicts && runs(sources)) others.push_back(std::move(sources));
    } catch (const InputError&) {
      continue;
    }
  }
  std::ranges::reverse(others);
  return others;
}

// The size alone proves little when many stacks are tried, so the bytes allocated must agree too.
void try_other_stacks(const LogFacts& log, const std::vector<Sources>& others, LoggedJob& job) {
  for (std::size_t first = 0; first < others.size(); first += thread_count()) {
    std::vector<std::optional<RequestMatch>> matches(std::min(thread_count(), others.size() - first));
    run_each(matches.size(), [&](std::size_t i) { matches[i] = match_request(log, resolve(others[first + i])); });
    const auto found = std::ranges::find_if(matches, [](const auto& one) { return one && one->agrees_on_allocated; });
    if (found == matches.end()) continue;
    const Sources& sources = others[first + static_cast<std::size_t>(found - matches.begin())];
    job.notes.push_back(fmt::format(
        "the log's figures match no tensor with transformers {}, and do with {}, so that was simulated; --stack gives "
        "the real versions",
        job.sources.stack.versions.at("transformers"), sources.stack.versions.at("transformers")));
    job.sources = sources;
    job.match = *found;
    job.has_guessed_stack = true;
    return;
  }
}

}  // namespace

LoggedJob logged_job(const LogFacts& log, Request request, const SourcesReader& read_sources) {
  const std::optional<Bytes> total = log.message && log.message->total >= kGiB ? log.message->total : std::nullopt;
  if (total && !request.device_memory_gib) request.device_memory_gib = in_gib(*total);
  if (request.device.empty()) request.device = named_device(log);
  LoggedJob job{.knows_size = !request.device.empty() || request.device_memory_gib};
  job.sources = on_logged_versions(log, request, read_sources, job.notes);
  // A job that has run was not on versions on which it cannot.
  if (job.sources.stack.origin == Stack::Origin::fresh_install && !log.has(Sign::illegal_access)) {
    job.sources = on_working_versions(job.sources, Pins({}, resolve(job.sources))).value_or(job.sources);
  }
  job.match = match_request(log, resolve(job.sources));
  // What is installed here need not be what the job ran on.
  const bool knows_version =
      request.stack.find("transformers") != std::string::npos || request.stack.find("installed") != std::string::npos;
  // A small request has the size of some layer's tensor on almost any stack.
  const AllocatorMessage message = log.message.value_or(AllocatorMessage());
  const bool is_telling = message.allocated && message.tried && message.tried->bytes >= kGiB;
  if (is_telling && !knows_version && !(job.match && job.match->agrees_on_allocated)) {
    try_other_stacks(log, on_other_stacks(log, request, job.sources, read_sources), job);
  }
  return job;
}

}  // namespace memplan
