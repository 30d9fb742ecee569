#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "support/units.hpp"

namespace memplan {

// What decides which samples a rank gets at each step, and when the Trainer stops to do something else.
struct Schedule {
  // A number of steps, or below 1 a share of the run. 0 stands for each epoch.
  using Interval = double;

  std::uint32_t seed = 0;
  bool shuffles = true;
  bool groups_by_length = false;
  bool drops_last = false;
  bool deals_samples = false;  // to the ranks in turn, dropping the rest; else whole batches are dealt
  std::string hides_order;     // the setting that does, if one does
  double epochs = 0;
  std::optional<Count> steps;           // overrides the epochs
  Count steps_done = 0;                 // by the checkpoint that it resumes
  bool resumes_in_first_order = false;  // The epoch that it resumes within is shuffled as the first was.
  bool evaluates_first = false;
  std::optional<Interval> evaluations;  // else only at the end
  std::optional<Interval> saves;
};

}  // namespace memplan
