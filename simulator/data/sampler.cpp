#include "simulator/data/sampler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "simulator/data/collator.hpp"

namespace memplan {
namespace {

constexpr Count kMostVisits = 30'000'000;  // of samples, after which no further epoch is begun

}  // namespace

// The length of the run follows Trainer.set_initial_training_values.
Sampler::Sampler(const Scenario& scenario)
    : scenario_(scenario), schedule_(scenario.schedule), rows_(std::ssize(scenario.data->train.rows)) {
  const Job& job = scenario.job;
  const Count round = job.batch * scenario.data_ranks();
  if (schedule_.deals_samples) rows_ = round_down(rows_, scenario.data_ranks());
  rounds_ = schedule_.drops_last ? rows_ / round : ceil_div(rows_, round);
  if (rounds_ == 0) {
    throw InputError(fmt::format("{}: {} samples fill no batch on each rank, so {} drops them all",
                                 scenario.data->source, rows_, scenario.key_of(Setting::dropped_last_batch)));
  }
  steps_per_epoch_ = scenario.stack.behaviour.counts_short_steps ? ceil_div(rounds_, job.accumulation)
                                                                 : std::max<Count>(rounds_ / job.accumulation, 1);
  const auto by_epochs = static_cast<Count>(std::ceil(schedule_.epochs * static_cast<double>(steps_per_epoch_)));
  last_step_ = schedule_.steps.value_or(by_epochs);
  if (last_step_ < first_step()) {
    throw InputError(fmt::format("{}: the run ends at step {}, so nothing is left to train; raise {} or {}",
                                 scenario.config, last_step_, scenario.key_of(Setting::epochs),
                                 scenario.key_of(Setting::steps)));
  }
}

Count Sampler::steps_in(Schedule::Interval interval) const {
  const double steps = interval == 0  ? static_cast<double>(steps_per_epoch_)
                       : interval < 1 ? interval * static_cast<double>(last_step_)
                                      : interval;
  return static_cast<Count>(std::ceil(steps));
}

Count Sampler::first_step_of(const std::optional<Schedule::Interval>& interval) const {
  return interval ? std::min(last_step_, round_up(first_step(), steps_in(*interval))) : last_step_;
}

bool Sampler::is_due(const std::optional<Schedule::Interval>& interval, Count step) const {
  return step == last_step_ || (interval && step % steps_in(*interval) == 0);
}

// Mirrors transformers' trainer_pt_utils.py, get_length_grouped_indices.
void Sampler::group_by_length(std::vector<std::uint32_t>& order) const {
  constexpr Count kMostStepsInGroup = 50;
  const Job& job = scenario_.job;
  const Count step = job.batch * job.accumulation;
  const Count group = step * std::clamp<Count>(rows_ / (4 * step), 1, kMostStepsInGroup);
  const auto length = [&](std::uint32_t row) { return length_of(scenario_.data->train.rows[row], job); };
  for (Count first = 0; first < rows_; first += group) {
    std::ranges::stable_sort(order.begin() + first, order.begin() + std::min(first + group, rows_), std::greater(),
                             length);
  }
  std::iter_swap(order.begin(), std::ranges::max_element(order, {}, length));
}

// Mirrors accelerate's data_loader.py, SeedableRandomSampler.__iter__, which draws `torch.randperm`.
std::vector<std::uint32_t> Sampler::order_of(Count epoch) const {
  std::vector<std::uint32_t> order(rows_);
  std::iota(order.begin(), order.end(), 0);
  if (!schedule_.shuffles) return order;
  std::mt19937 generator(schedule_.seed + static_cast<std::uint32_t>(epoch));
  for (std::size_t i = 0; i + 1 < order.size(); ++i) std::swap(order[i], order[i + generator() % (order.size() - i)]);
  if (schedule_.groups_by_length) group_by_length(order);
  return order;
}

// Mirrors accelerate's data_loader.py, BatchSamplerShard._iter_with_no_split, or ms-swift's class of that name.
void Sampler::fill(std::vector<std::uint32_t>& batch, Rows order, Count round, Count rank) const {
  const Count size = scenario_.job.batch;
  const Count ranks = scenario_.data_ranks();
  const bool is_dealt = schedule_.deals_samples;
  const Count start = round * ranks * size + (is_dealt ? rank : rank * size);
  const Count stride = is_dealt ? ranks : 1;
  batch.resize(ranks > 1 && !is_dealt ? size : std::min(size, ceil_div(rows_ - start, stride)));
  for (Count i = 0; i < std::ssize(batch); ++i) {
    const Count place = start + i * stride;
    batch[i] = order[place < rows_ ? place : place % rows_];
  }
}

// Steps end as in Trainer._inner_training_loop.
bool Sampler::for_each(const std::function<bool(const Turn&, Rows)>& visit) const {
  constexpr Count kCostOfSeeding = 256;
  const Job& job = scenario_.job;
  const Count ranks = scenario_.data_ranks();
  const bool epoch_ends_step = scenario_.stack.behaviour.epochs_end_steps || rounds_ < job.accumulation;
  const Count first_epoch = schedule_.steps_done / steps_per_epoch_;
  Turn turn{.step = first_epoch * steps_per_epoch_ + 1};
  std::vector<std::uint32_t> batch;
  Count visits = 0;
  for (Count epoch = first_epoch; epoch < ceil_div(last_step_, steps_per_epoch_); ++epoch) {
    if (visits > kMostVisits) return false;
    visits += rounds_ * ranks * job.batch + kCostOfSeeding;
    if (visits > 4 * kMostVisits) return false;
    const bool is_resumed_within = epoch == first_epoch && schedule_.steps_done % steps_per_epoch_ > 0;
    const std::vector<std::uint32_t> order =
        order_of(is_resumed_within && schedule_.resumes_in_first_order ? 0 : epoch);
    for (Count round = 0; round < rounds_; ++round) {
      for (turn.rank = 0; turn.rank < ranks && turn.step >= first_step(); ++turn.rank) {
        fill(batch, order, round, turn.rank);
        if (!visit(turn, batch)) return true;
      }
      if (++turn.micro_step < job.accumulation && !(epoch_ends_step && round + 1 == rounds_)) continue;
      turn = {.step = turn.step + 1};
      if (turn.step > last_step_) return true;
    }
  }
  return true;
}

}  // namespace memplan
