#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "model_specs/job/scenario.hpp"

namespace memplan {

// When a micro-batch runs, and where.
struct Turn {
  Count step = 1;  // of the optimizer, from 1
  Count micro_step = 0;
  Count rank = 0;

  auto operator<=>(const Turn&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

// The Trainer's data loader: PyTorch's permutation from the epoch's seed, cut into batches that accelerate deals out to
// the ranks in turn. It fills an epoch's last round from the epoch's first samples.
// It mirrors transformers' trainer.py, Trainer.get_train_dataloader.
class Sampler {
 public:
  using Rows = std::span<const std::uint32_t>;

  explicit Sampler(const Scenario& scenario);

  Count first_step() const { return schedule_.steps_done + 1; }
  Count last_step() const { return last_step_; }
  // The first step after which something that recurs at this interval, such as a save, comes due.
  Count first_step_of(const std::optional<Schedule::Interval>& interval) const;
  bool is_due(const std::optional<Schedule::Interval>& interval, Count step) const;

  // Visits the run's batches in order until `visit` says no. Returns false if the run is too long to go through.
  bool for_each(const std::function<bool(const Turn&, Rows)>& visit) const;

 private:
  Count steps_in(Schedule::Interval interval) const;
  void group_by_length(std::vector<std::uint32_t>& order) const;
  void fill(std::vector<std::uint32_t>& batch, Rows order, Count round, Count rank) const;
  std::vector<std::uint32_t> order_of(Count epoch) const;

  const Scenario& scenario_;
  const Schedule& schedule_;
  Count rows_;
  Count rounds_;  // of an epoch: one batch for each rank
  Count steps_per_epoch_;
  Count last_step_;
};

}  // namespace memplan
