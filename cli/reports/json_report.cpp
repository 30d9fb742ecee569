#include "cli/reports/json_report.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/reports/compare_words.hpp"
#include "cli/reports/diagnosis_text.hpp"
#include "cli/reports/job_summary.hpp"
#include "model_specs/hardware/speed_constants.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/loops/training.hpp"
#include "support/secrets.hpp"

namespace memplan {
namespace {

constexpr int kSchema = 1;

std::string printed(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n'; }

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json to_json(const RankPeak& peak, const Cluster& cluster) {
  Json by_role = Json::object();
  for (std::size_t role = 0; role < kRoleCount; ++role) by_role[name_of(static_cast<Role>(role))] = peak.by_role[role];
  Json json = {{"allocated_bytes", peak.allocated},
               {"reserved_bytes", peak.reserved},
               {"device_bytes", cluster.shown_by_driver(peak.reserved)},
               {"phase", name_of(peak.phase)},
               {"role_bytes", by_role}};
  for (const PeakHolder& holder : peak.holders) {
    json["holders"].push_back({{"name", holder.name}, {"bytes", holder.bytes}, {"why", holder.why}});
  }
  return json;
}

Json to_json(const TensorTotals& tensors) {
  Json phases = Json::object();
  for (std::size_t phase = 0; phase < kPhaseCount; ++phase) {
    if (const std::optional<Bytes>& peak = tensors.phase_peak[phase]) {
      phases[name_of(static_cast<Phase>(phase))] = *peak;
    }
  }
  return {{"phase_peak_bytes", phases},
          {"resident_bytes", tensors.resident},
          {"host_resident_bytes", tensors.host_resident}};
}

Json origin_of(const Row& row, const Dataset& dataset) {
  return {{"file", dataset.files[row.file]}, {"row", row.number}};
}

Json origin_of(const Failure& failure, const Report& report) {
  if (!failure.sample || !report.data) return nullptr;
  const Dataset& dataset = *report.scenario.data;
  return origin_of((report.data->failing ? dataset.train : dataset.eval).rows[*failure.sample], dataset);
}

Json to_json(const std::optional<Failure>& failure, const Report& report) {
  if (!failure) return nullptr;
  return {{"phase", name_of(failure->request.phase)},
          {"tensor", failure->tensor},
          {"tried_bytes", failure->request.tried},
          {"allocated_bytes", failure->request.allocated},
          {"rank", failure->rank},
          {"step", or_null(failure->step)},
          {"sample", or_null(failure->sample)},
          {"origin", origin_of(*failure, report)}};
}

Json to_json(const std::optional<SeenBatch>& batch) {
  if (!batch) return nullptr;
  return {{"step", batch->step},       {"micro_step", batch->micro_step}, {"rank", batch->rank},
          {"samples", batch->samples}, {"tokens", batch->tokens},         {"tensor_peak_bytes", batch->tensor_peak}};
}

Json to_json(const std::optional<Fragmentation>& run) {
  if (!run) return nullptr;
  return {{"batches", run->batches},
          {"reserved_bytes", run->reserved},
          {"fails", run->fails},
          {"cured_by_expandable_segments", run->fails ? Json(run->is_cured_by_expansion) : Json()}};
}

Json to_json(const std::optional<LongRun>& run) {
  if (!run) return nullptr;
  return {{"lengths", name_of(run->lengths)}, {"rank", run->rank},
          {"first_step", run->first_step},    {"steps", run->reserved.size()},
          {"batches", run->batches},          {"fails_at_step", or_null(run->fails_at)},
          {"reserved_bytes", run->reserved},  {"allocated_bytes", run->allocated}};
}

Json to_json(const std::optional<DataReport>& data, const Scenario& scenario) {
  constexpr std::size_t kMostListed = 100;
  if (!data) return nullptr;
  Json longest = Json::array();
  for (const Row& row : scenario.data->train.longest_rows(data->safe_cutoff, data->too_long > 0 ? kMostListed : 0)) {
    longest.push_back(origin_of(row, *scenario.data));
    longest.back()["tokens"] = std::max(row.tokens, row.other_tokens);
  }
  return {{"samples", data->samples},
          {"steps", data->steps},
          {"too_long", data->too_long},
          {"longest", longest},
          {"safe_cutoff", data->safe_cutoff},
          {"dropped_token_share", data->dropped_share},
          {"failure_chance", or_null(data->chance_of_failure)},
          {"failing_batch", to_json(data->failing)},
          {"heaviest_batch", to_json(data->heaviest)},
          {"lightest_beside", to_json(data->lightest_beside)},
          {"fragmentation", to_json(data->fragmentation)}};
}

Json to_json(const std::optional<Speed>& speed) {
  if (!speed) return nullptr;
  return {{"step_seconds", speed->step_seconds},
          {"error_median", speed_fit().error_median},
          {"error_p90", speed_fit().error_p90},
          {"unmeasured", speed->unmeasured}};
}

Json job_of(const Scenario& scenario) {
  return {{"trainer", scenario.trainer->id()}, {"objective", objective_of(scenario.job)},
          {"tuning", tuning_of(scenario)},     {"max_length", scenario.job.cutoff},
          {"micro_batch", scenario.job.batch}, {"backend", back_end_of(scenario)},
          {"assumed", assumed_keys(scenario)}};
}

Json to_json(const Warnings& warnings) {
  Json list = Json::array();
  for (const Warning& warning : warnings) list.push_back({{"id", warning.id}, {"message", warning.message}});
  return list;
}

Json to_json(const Report& report) {
  const Scenario& scenario = report.scenario;
  const Cluster& cluster = scenario.cluster;
  Json ranks = Json::array();
  for (const RankPeak& peak : report.ranks) {
    const bool binds = peak.rank == report.peak.rank;
    ranks.push_back({{"rank", peak.rank},
                     {"peak", to_json(binds ? report.peak : peak, cluster)},
                     {"resident_bytes", peak.resident},
                     {"binds", binds},
                     {"stage", stage_of(peak.rank, scenario)}});
  }

  return {{"schema", kSchema},
          {"job", job_of(scenario)},
          {"verdict", name_of(report.verdict)},
          {"model", {{"name", scenario.model.name}, {"source", scenario.model.source}}},
          {"device", cluster.device.name},
          {"devices", cluster.ranks},
          {"stack", scenario.stack.versions},
          {"parameters", {{"total", report.total_parameters}, {"trainable", report.trainable_parameters}}},
          {"tensors", to_json(report.tensors)},
          {"peak", to_json(report.peak, cluster)},
          {"capacity_bytes", cluster.capacity()},
          {"margin_bytes", cluster.margin},
          {"host",
           {{"peak_bytes", report.host.peak},
            {"phase", name_of(report.host.phase)},
            {"before_first_step_bytes", report.host.before_first_step},
            {"nvme_bytes", report.host.nvme},
            {"capacity_bytes", or_null(cluster.host_memory)},
            {"capacity_is_assumed", cluster.host_memory_is_assumed}}},
          {"max_tokens", report.max_tokens},
          {"oom", to_json(report.failure, report)},
          {"ranks", ranks},
          {"tokens_per_second", report.speed ? Json(report.speed->tokens_per_second) : Json()},
          {"speed", to_json(report.speed)},
          {"warnings", to_json(scenario.warnings)},
          {"dataset", to_json(report.data, scenario)},
          {"run", to_json(report.run)}};
}

Json to_json(const std::vector<Change>& changes) {
  Json values = Json::object();
  for (const Change& change : changes) values[change.key] = Json::parse(change.after);
  return values;
}

Json to_json(const Plan& plan) {
  Json effects = Json::array();
  for (const Effect& effect : plan.effects) {
    effects.push_back({{"keys", effect.keys},
                       {"saved_bytes", effect.saved},
                       {"speed_ratio", effect.speed_ratio},
                       {"unmeasured", effect.unmeasured}});
  }
  Environment environment = plan.sources.environment;
  std::erase_if(environment, [](const auto& variable) { return is_secret(variable.first, variable.second); });
  return {{"changes", to_json(plan.changes)}, {"env", environment}, {"changes_learning", plan.lossy_keys},
          {"packages", plan.packages},        {"effects", effects}, {"report", to_json(plan.report)}};
}

Json to_json(const Outline& outline, const Sources& given) {
  const bool is_timed = outline.scenario.cluster.device.rates.are_known;
  return {{"changes", to_json(changes_between(given, outline.sources))},
          {"tokens_per_second", is_timed ? Json(outline.tokens_per_second) : Json()},
          {"host_bytes", outline.host}};
}

Json to_json(const Prospect& prospect, const Sources& given) {
  std::vector<std::string_view> names;
  for (const Allowance allowance : prospect.allowances) names.push_back(name_of(allowance));
  return {{"allow", names}, {"settings", prospect.outline ? to_json(*prospect.outline, given) : Json()}};
}

Json to_json(const CutoffTrade& trade, const Sources& given) {
  const bool is_timed = trade.outline.scenario.cluster.device.rates.are_known;
  return {{"cutoff", trade.cutoff},
          {"samples_cut", or_null(trade.samples_cut)},
          {"dropped_token_share", or_null(trade.share_of_tokens_cut)},
          {"epoch_seconds", is_timed ? or_null(trade.seconds_per_epoch) : Json()},
          {"settings", to_json(trade.outline, given)}};
}

Json range_of(const std::optional<double>& estimate) {
  return estimate ? Json{spread_of(*estimate).low, spread_of(*estimate).high} : Json();
}

}  // namespace

std::string report_as_json(const Report& report) { return printed(to_json(report)); }

std::string exploration_as_json(const Exploration& found) {
  Json methods = Json::array();
  for (const Reach& reach : found.methods) {
    Json starter = reach.starter ? to_json(*reach.starter, reach.given) : Json();
    if (reach.starter) starter["max_length"] = reach.starter->scenario.job.cutoff;
    methods.push_back({{"tuning", name_of(reach.method)},
                       {"max_tokens", reach.max_tokens()},
                       {"plan", reach.longest ? to_json(*reach.longest) : Json()},
                       {"starter", starter},
                       {"obstacle", reach.longest ? Json() : Json(reach.obstacle)},
                       {"fewest_devices", or_null(reach.fewest_devices)}});
  }
  const Reach* suggested = found.suggested();
  return printed({{"schema", kSchema},
                  {"job", job_of(found.given)},
                  {"methods", methods},
                  {"suggested", suggested != nullptr ? Json(name_of(suggested->method)) : Json()}});
}

std::string plans_as_json(const Planning& planning, const Sources& sources) {
  const Sources given = launchable(sources, planning.given.job);
  Json prospects = Json::array();
  for (const Prospect& prospect : planning.prospects) prospects.push_back(to_json(prospect, given));
  Json cutoffs = Json::array();
  for (const CutoffTrade& trade : planning.cutoffs) cutoffs.push_back(to_json(trade, given));
  Json plans = Json::array();
  for (const Plan& plan : planning.plans) plans.push_back(to_json(plan));
  return printed({{"schema", kSchema},
                  {"job", job_of(planning.given)},
                  {"plans", plans},
                  {"nearest", planning.nearest ? to_json(*planning.nearest) : Json()},
                  {"fewest_devices", or_null(planning.fewest_devices)},
                  {"if_allowed", prospects},
                  {"cutoffs", cutoffs}});
}

std::string options_as_json(const Comparison& comparison) {
  Json list = Json::array();
  for (const Option& option : comparison.options) {
    list.push_back({{"device", option.offer.device.name},
                    {"devices", or_null(option.devices)},
                    {"headroom_bytes", option.plan ? Json(option.plan->report.headroom()) : Json()},
                    {"global_batch", comparison.global_batch},
                    {"hours", or_null(option.hours)},
                    {"hours_range", range_of(option.hours)},
                    {"cost", or_null(option.cost)},
                    {"cost_range", range_of(option.cost)},
                    {"obstacle", option.plan ? Json() : Json(option.obstacle)},
                    {"plan", option.plan ? to_json(*option.plan) : Json()}});
  }
  return printed({{"schema", kSchema},
                  {"job", job_of(comparison.given)},
                  {"options", list},
                  {"recommended", or_null(comparison.recommended)},
                  {"warnings", to_json(comparison.given.warnings)}});
}

std::string diagnosis_as_json(const Diagnosis& diagnosis) {
  Json json = {{"schema", kSchema},
               {"job", diagnosis.job ? job_of(*diagnosis.job) : Json()},
               {"cause", name_of(diagnosis.cause)},
               {"confidence", name_of(diagnosis.confidence)},
               {"evidence", evidence_of(diagnosis)},
               {"advice", diagnosis.advice},
               {"steps_done", or_null(diagnosis.steps_done)},
               {"changes", to_json(diagnosis.changes)},
               {"fix",
                {{"config", diagnosis.fix.config},
                 {"deepspeed_file", diagnosis.fix.deepspeed_file},
                 {"accelerate_file", diagnosis.fix.accelerate_file},
                 {"fsdp_file", diagnosis.fix.fsdp_file},
                 {"shell", diagnosis.fix.shell}}},
               {"versions", diagnosis.versions}};
  if (!diagnosis.tensor.empty()) json["tensor"] = diagnosis.tensor;
  if (diagnosis.tokens) json["tokens"] = *diagnosis.tokens;
  return printed(json);
}

std::string models_as_json(const std::vector<ModelSpec>& models) {
  Json list = Json::array();
  for (const ModelSpec& model : models) {
    list.push_back({{"name", model.name}, {"family", model.family->type}, {"parameters", count_parameters(model)}});
  }
  return printed({{"schema", kSchema}, {"models", list}});
}

std::string devices_as_json(const std::vector<Device>& devices) {
  Json list = Json::array();
  for (const Device& device : devices) {
    list.push_back({{"name", device.name},
                    {"aliases", device.aliases},
                    {"total_bytes", device.total},
                    {"total_is_assumed", device.total_is_assumed},
                    {"node",
                     {{"devices", device.node.devices},
                      {"memory_bytes", device.node.memory},
                      {"network_bytes_per_second", device.node.network}}}});
  }
  return printed({{"schema", kSchema}, {"devices", list}});
}

}  // namespace memplan
