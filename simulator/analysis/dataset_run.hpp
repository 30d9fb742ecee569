#pragma once

#include "simulator/analysis/record_batches.hpp"
#include "simulator/analysis/report.hpp"

namespace memplan {

// The run of a job whose lengths are known.
class DatasetRun {
 public:
  explicit DatasetRun(const Scenario& scenario);

  // The run's heaviest batch, or, where the order is not known, the heaviest that any order makes.
  std::vector<Workload> heaviest();

  // Given the report on those workloads, adds when the run fails, and what the data are like.
  void follow(Report& report);

  // Given that, the verdict and `max_tokens`, adds the safe cutoff and what it cuts.
  void add_safe_cutoff(Report& report) const;

 private:
  SeenBatch seen(const RealBatch& batch);
  void find_failure(Report& report, DataReport& data);
  std::optional<Failure> failure_without_long_batch() const;
  double chance_of_failure() const;
  void look_around(const RealBatch& batch, const RealBatch& last_replayed, DataReport& data);

  const Scenario& scenario_;
  Sampler sampler_;
  std::optional<RecordBatches> records_;
};

}  // namespace memplan
