#include "simulator/analysis/dataset_run.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

#include "simulator/analysis/verdict.hpp"
#include "simulator/loops/training.hpp"

namespace memplan {
namespace {

constexpr Turn kEndOfRun{.step = std::numeric_limits<Count>::max()};
constexpr std::size_t kRecordsReplayed = 12;
constexpr std::size_t kNeighboursReplayed = 20;

// What stands in for a load's weight where simulating each would cost too much.
auto rough_weight(const Load& load) {
  return std::tuple(load.samples * load.length, load.images.total + load.frames.total, load.real_tokens);
}

Count longest_row(const std::vector<Row>& all, std::span<const std::uint32_t> rows, const Job& job) {
  return std::ranges::max(
      rows, {}, [&](std::uint32_t row) { return std::pair(length_of(all[row], job), all[row].images.total); });
}

std::optional<FailedRequest> failure_in(const Scenario& scenario, const Workload& workload) {
  return replay_on_device(record_training(scenario, workload), scenario.cluster.allocator, scenario.cluster.capacity())
      .failure;
}

Fragmentation replay_in_order(const Scenario& scenario, const std::deque<Load>& loads) {
  const auto per_step = static_cast<std::size_t>(distinct_micro_steps(scenario.job));
  Workload workload{.train = shape_of(loads.back(), scenario)};
  for (std::size_t i = 0; i < loads.size(); ++i) {
    if (i % per_step == 0) workload.steps.emplace_back();
    workload.steps.back().push_back(shape_of(loads[i], scenario));
  }
  const Cluster& cluster = scenario.cluster;
  const Recording recording = record_training(scenario, workload);
  const DeviceUse use = replay_on_device(recording, cluster.allocator, cluster.capacity());
  Fragmentation found{std::ssize(loads), use.reserved, use.failure.has_value()};
  if (found.fails && !cluster.allocator.expandable_segments) {
    AllocatorSettings expanding =
        cluster.device.platform == Platform::ascend ? AllocatorSettings::for_ascend() : AllocatorSettings();
    expanding.expandable_segments = true;
    found.is_cured_by_expansion = !replay_on_device(recording, expanding, cluster.capacity()).failure;
  }
  return found;
}

}  // namespace

DatasetRun::DatasetRun(const Scenario& scenario) : scenario_(scenario), sampler_(scenario) {
  if (scenario.schedule.hides_order.empty()) records_.emplace(scenario, sampler_);
}

std::vector<Workload> DatasetRun::heaviest() {
  const std::optional<RealBatch> batch =
      records_ && records_->is_whole_run() ? records_->heaviest_before(kEndOfRun) : std::nullopt;
  if (!batch) return workloads_of(scenario_);
  std::vector<Workload> workloads;
  for (const Count rank : representative_ranks(scenario_)) {
    workloads.push_back({rank, shape_of(batch->load, scenario_), eval_batch_of_dataset(scenario_)});
  }
  return workloads;
}

SeenBatch DatasetRun::seen(const RealBatch& batch) {
  SeenBatch shown{batch.turn.step, batch.turn.micro_step, batch.turn.rank, {batch.rows.begin(), batch.rows.end()}};
  for (const std::uint32_t row : batch.rows) {
    shown.tokens.push_back(length_of(scenario_.data->train.rows[row], scenario_.job));
  }
  if (records_) shown.tensor_peak = records_->tensor_peak(batch.load);
  return shown;
}

// The model's states, an evaluation and a save fail at a step of their own.
std::optional<Failure> DatasetRun::failure_without_long_batch() const {
  const Schedule& schedule = scenario_.schedule;
  for (const Count rank : representative_ranks(scenario_)) {
    const Workload workload{rank, smallest_batch(scenario_), eval_batch_of_dataset(scenario_)};
    const std::optional<FailedRequest> request = failure_in(scenario_, workload);
    if (!request) continue;
    Failure failure = describe_failure(*request, scenario_, workload);
    failure.step = std::min(sampler_.first_step() + request->steps_done, sampler_.last_step());
    if (request->phase == Phase::save) failure.step = sampler_.first_step_of(schedule.saves);
    if (request->phase != Phase::eval) return failure;
    failure.step = schedule.evaluates_first ? sampler_.first_step() : sampler_.first_step_of(schedule.evaluations);
    if (const std::vector<Row>& rows = scenario_.data->eval.rows; !rows.empty()) {
      const Count longest =
          std::ranges::max_element(rows, {}, [&](const Row& row) { return length_of(row, scenario_.job); }) -
          rows.begin();
      failure.sample = longest;
      failure.rank = longest / scenario_.job.eval_batch.value_or(1) % scenario_.cluster.ranks;
    }
    return failure;
  }
  return std::nullopt;
}

// That the run draws a sample which fails in a batch of its like.
double DatasetRun::chance_of_failure() const {
  const Job& job = scenario_.job;
  const std::vector<Row>& rows = scenario_.data->train.rows;
  std::vector<std::uint32_t> by_weight(rows.size());
  std::iota(by_weight.begin(), by_weight.end(), 0);
  std::ranges::sort(by_weight, {},
                    [&](std::uint32_t row) { return std::pair(length_of(rows[row], job), rows[row].images.total); });
  const auto first_failing = std::ranges::partition_point(by_weight, [&](std::uint32_t row) {
    const BatchShape batch = shape_of(load_of(scenario_, std::vector(job.batch, row)), scenario_);
    return std::ranges::none_of(representative_ranks(scenario_), [&](Count rank) {
      return failure_in(scenario_, {rank, batch}).has_value();
    });
  });
  const double drawn = static_cast<double>(sampler_.last_step() - sampler_.first_step() + 1) *
                       static_cast<double>(job.batch * job.accumulation * scenario_.data_ranks());
  double all_missed = 1;
  for (Count left = std::ssize(rows); left > first_failing - by_weight.begin(); --left) {
    all_missed *= std::max(0.0, 1 - drawn / static_cast<double>(left));
  }
  return 1 - all_missed;
}

void DatasetRun::find_failure(Report& report, DataReport& data) {
  std::optional<Failure> failure = failure_without_long_batch();
  if (!records_) {
    data.chance_of_failure = failure ? 1 : report.failure ? chance_of_failure() : 0;
    if (failure) report.failure = failure;
    if (failure) report.verdict = Verdict::oom;
    return;
  }
  const bool comes_later = !failure || failure->request.phase >= Phase::eval;
  const Turn end = failure ? Turn{.step = failure->step.value_or(0) + 1} : kEndOfRun;
  if (const std::optional<RealBatch> batch = comes_later ? records_->first_failure_before(end) : std::nullopt) {
    data.failing = seen(*batch);
    for (const Workload& workload : records_->in_its_turn(batch->turn, batch->load)) {
      const std::optional<FailedRequest> request = failure_in(scenario_, workload);
      if (!request) continue;
      failure = describe_failure(*request, scenario_, workload);
      failure->rank = batch->turn.rank;
      failure->step = batch->turn.step;
      failure->sample = longest_row(scenario_.data->train.rows, batch->rows, scenario_.job);
      break;
    }
    const std::optional<RealBatch> before = records_->heaviest_before(batch->turn);
    if (before) data.heaviest = seen(*before);
    look_around(*batch, before.value_or(*batch), data);
    if (!before) data.fragmentation.reset();
  } else if (const std::optional<RealBatch> heaviest = comes_later ? records_->heaviest_before(end) : std::nullopt) {
    data.heaviest = seen(*heaviest);
    look_around(*heaviest, *heaviest, data);
  }
  if (!failure && !records_->is_whole_run()) return;
  report.failure = failure;
  // The heaviest batch may fit only because of when it comes, which another seed or a resume would change.
  if (report.verdict == Verdict::oom) report.verdict = Verdict::tight;
  if (failure) report.verdict = Verdict::oom;
}

// Finds the lightest batch that runs beside `batch`, and replays a rank's run up to `last_replayed`.
void DatasetRun::look_around(const RealBatch& batch, const RealBatch& last_replayed, DataReport& data) {
  RealBatch lightest = batch;
  std::deque<Load> records;
  std::deque<Load> neighbours;
  sampler_.for_each([&](const Turn& turn, Sampler::Rows rows) {
    const auto round = [](const Turn& of) { return std::pair(of.step, of.micro_step); };
    if (round(turn) == round(batch.turn)) {
      const Load load = load_of(scenario_, rows);
      if (rough_weight(load) < rough_weight(lightest.load)) lightest = {turn, load, {rows.begin(), rows.end()}};
    }
    if (turn.rank == last_replayed.turn.rank && turn <= last_replayed.turn) {
      neighbours.push_back(load_of(scenario_, rows));
      if (neighbours.size() > kNeighboursReplayed) {
        if (records.empty() || rough_weight(neighbours.front()) > rough_weight(records.back())) {
          records.push_back(neighbours.front());
        }
        if (records.size() > kRecordsReplayed) records.pop_front();
        neighbours.pop_front();
      }
    }
    return round(turn) <= round(batch.turn);
  });
  if (scenario_.cluster.ranks > 1) data.lightest_beside = seen(lightest);
  records.insert(records.end(), neighbours.begin(), neighbours.end());
  data.fragmentation = replay_in_order(scenario_, records);
}

void DatasetRun::follow(Report& report) {
  DataReport data{.samples = std::ssize(scenario_.data->train.rows), .steps = sampler_.last_step()};
  find_failure(report, data);
  if (data.fragmentation && data.fragmentation->fails) report.verdict = std::max(report.verdict, Verdict::tight);
  report.data = data;
}

void DatasetRun::add_safe_cutoff(Report& report) const {
  if (!report.data) return;
  const Job& job = scenario_.job;
  const Split& split = scenario_.data->train;
  DataReport& data = *report.data;
  data.safe_cutoff = std::min(report.max_tokens, job.cutoff);
  if (job.packs) {
    if (report.verdict == Verdict::fits) data.safe_cutoff = job.cutoff;  // No packed row has another length.
    data.too_long = data.safe_cutoff < job.cutoff ? data.samples : 0;
    return;
  }
  data.too_long = split.longer_than(data.safe_cutoff, job.cutoff);
  data.dropped_share = 1 - static_cast<double>(split.total_tokens(data.safe_cutoff)) /
                               static_cast<double>(split.total_tokens(job.cutoff));
}

}  // namespace memplan
