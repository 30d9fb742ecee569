#include "cli/commands.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/host/native_host.hpp"
#include "cli/options.hpp"
#include "cli/reports/compare_page.hpp"
#include "cli/reports/compare_table.hpp"
#include "cli/reports/diagnosis_text.hpp"
#include "cli/reports/dot_report.hpp"
#include "cli/reports/explore_text.hpp"
#include "cli/reports/html_report.hpp"
#include "cli/reports/json_report.hpp"
#include "cli/reports/memory_snapshot.hpp"
#include "cli/reports/plan_text.hpp"
#include "cli/reports/text_report.hpp"
#include "cli/reports/words.hpp"
#include "model_specs/families/catalog.hpp"
#include "planner/other_versions.hpp"
#include "simulator/analysis/check.hpp"
#include "support/run_all.hpp"
#include "support/text_stream.hpp"
#include "trainers/common/log_marks.hpp"
#include "trainers/common/transformers_trainer.hpp"
#include "trainers/common/versions.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

constexpr int kBadInput = 2;

int status_of(bool is_yes) { return is_yes ? 0 : 1; }

// It replaces only an empty file, or an earlier one of its kind, which has the signature near its start.
OutputFile picture(const char* option, const std::string& path, std::string content, std::string_view signature,
                   const Host& host) {
  constexpr std::size_t kStart = 512;
  if (const std::string start = read_start(host, path, kStart);
      !start.empty() && start.find(signature) == std::string::npos) {
    throw InputError(
        fmt::format("{}: would overwrite {}, which memplan did not write; name another file", option, path));
  }
  return {option, path, std::move(content)};
}

std::vector<std::string> paths_of(const std::vector<OutputFile>& files) {
  std::vector<std::string> paths;
  for (const OutputFile& file : files) {
    if (!file.is_removed) paths.push_back(file.path);
  }
  return paths;
}

Outcome run_explore(const Options& options, Host& host) {
  if (const std::string& model = options.model; host.open(model)) {
    throw InputError(model +
                     ": this is a file; name a model or its folder, or give a training config to `memplan plan`");
  }
  Request request = options.request;
  const Trainer& trainer = likeliest_trainer(request.trainer);
  request.trainer = trainer.id();
  request.overrides.insert(
      request.overrides.begin(),
      trainer.key_of(Setting::model) + '=' + Json(options.model).dump(-1, ' ', false, Json::error_handler_t::replace));
  const Sources sources = read_sources(request, host);
  const Exploration found = explore([&](TuningMethod method) { return trainer.made_starter(sources, method, host); });
  const Reach* chosen = options.method ? &found.methods[static_cast<std::size_t>(*options.method)] : found.suggested();
  const bool fits = chosen != nullptr && chosen->starter;
  std::vector<OutputFile> files;
  if (fits && !options.out.empty()) files = trainer.launch_files(chosen->starter->sources, options.out, host);
  host.write(files, sources.files);
  return {status_of(fits),
          options.json ? exploration_as_json(found) : exploration_as_text(found, chosen, paths_of(files))};
}

Outcome run_check(const Options& options, Host& host) {
  const Sources sources = read_sources(options.request, host);
  const Report report = check_across_versions(sources);
  std::vector<OutputFile> files;
  if (!options.html.empty()) {
    files.push_back(picture("--html", options.html, report_as_html(report), kPageSignature, host));
  }
  if (!options.snapshot.empty()) {
    files.push_back(picture("--snapshot", options.snapshot, memory_snapshot(report), kSnapshotSignature, host));
  }
  if (!options.dot.empty()) files.push_back(picture("--dot", options.dot, report_as_dot(report), kDotSignature, host));
  host.write(files, sources.files);
  return {status_of(report.verdict == Verdict::fits || report.verdict == Verdict::tight),
          options.json ? report_as_json(report) : report_as_text(report)};
}

Outcome run_plan(const Options& options, Host& host) {
  const Sources sources = read_sources(options.request, host);
  const Planning planning = plan(sources, options.constraints);
  const bool is_found = !planning.plans.empty();
  std::vector<OutputFile> files;
  if (is_found && !options.out.empty()) {
    const Plan& best = planning.plans.front();
    files = sources.trainer->launch_files(best.sources, options.out, host);
  }
  const std::vector<std::string> written = paths_of(files);
  if (!options.html.empty()) {
    files.push_back(picture("--html", options.html, plans_as_html(planning), kPageSignature, host));
  }
  host.write(files, sources.files);
  const std::string text = options.json ? plans_as_json(planning, sources) : plans_as_text(planning, written);
  if (!options.constraints.needs_deepspeed) return {status_of(is_found), text};
  return {status_of(is_found), is_found ? planning.plans.front().sources.deepspeed.value_or(Document()).as_json() : "",
          text};
}

Outcome run_compare(const Options& options, Host& host) {
  const auto progress = [&](std::size_t done, std::size_t all) {
    const std::string text = fmt::format("planned {} of {} devices", done, all);
    host.show_progress(done < all ? text : std::string(text.size(), ' '));
  };
  Sources sources = read_sources(options.request, host);
  const Comparison found = compare(sources, options.constraints, options.market, progress);
  sources.files.insert(sources.files.end(), options.compared.begin(), options.compared.end());
  if (!options.html.empty()) {
    host.write({picture("--html", options.html, options_as_html(found), kPageSignature, host)}, sources.files);
  }
  const auto format = options.json ? options_as_json : options.csv ? options_as_csv : options_as_text;
  return {status_of(std::ranges::any_of(found.options, [](const Option& option) { return option.plan.has_value(); })),
          format(found)};
}

Outcome run_diagnose(const Options& options, Host& host) {
  const LogFacts log = read_log(*(options.log == "-" ? host.standard_input() : open_file(host, options.log)),
                                stack_libraries(), log_marks());
  const bool has_job = !options.request.config.empty() || !options.request.overrides.empty() ||
                       !options.request.pasted_overrides.empty();
  const auto read = [&](const Request& request) { return read_sources(request, host); };
  const std::string& id = options.request.trainer.empty() ? log.trainer.trainer : options.request.trainer;
  const Diagnosis diagnosis =
      has_job ? diagnose(log, options.request, read) : diagnose(log, likeliest_trainer(id, {}, log.trainer.command));
  return {status_of(diagnosis.cause != Cause::unknown),
          (options.json ? diagnosis_as_json : diagnosis_as_text)(diagnosis)};
}

}  // namespace

Outcome run_command(const std::vector<std::string>& arguments, Host& host) try {
  const AllowThreads threads(host.threads());
  Options options = parse_options(arguments, host);

  switch (options.command) {
    case Command::explore: return run_explore(options, host);
    case Command::check: return run_check(options, host);
    case Command::plan: return run_plan(options, host);
    case Command::compare: return run_compare(options, host);
    case Command::diagnose: return run_diagnose(options, host);
    case Command::models: return {0, (options.json ? models_as_json : models_as_text)(catalog_models())};
    case Command::devices: return {0, (options.json ? devices_as_json : devices_as_text)(catalog_devices())};
    case Command::help: break;
  }
  return {0, options.help};
} catch (const std::exception& error) {
  return {kBadInput, "", line("error: {}", error.what())};
}

int run_program(const std::vector<std::string>& arguments, const std::vector<std::string>& python_path) {
  NativeHost host(python_path, isatty(STDERR_FILENO) != 0);
  const Outcome outcome = run_command(arguments, host);
  std::fputs(outcome.errors.c_str(), stderr);
  if (std::fputs(outcome.output.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) return outcome.status;
  std::fputs("error: cannot write to standard output\n", stderr);
  return kBadInput;
}

}  // namespace memplan
