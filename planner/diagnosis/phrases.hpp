#pragma once

#include <span>
#include <string_view>

#include "planner/diagnosis/log_facts.hpp"

namespace memplan {

enum class Action {
  note,
  note_in_function_name,
  note_at_line_start,
  note_outer_frame,  // DeepSpeed's optimizer runs inside it, and a rank that lags may print it after the optimizer's.
  read_message,
  read_exception,
  read_progress,
  read_version,
  read_mark,
  read_device,
  read_ranks,
  read_signal,
  count_loss,
  read_step,
  start_traceback,
  start_run,
  end_training,
  start_evaluation,
  end_evaluation
};

// Something that a library prints, and what the reader does on meeting it.
struct Phrase {
  std::string_view text;  // squeezed, and of at least four letters
  Sign sign = Sign::count;
  Action action = Action::note;
  std::string_view unless_before;  // It means something else where this follows it.
};

std::span<const Phrase> known_phrases();

}  // namespace memplan
