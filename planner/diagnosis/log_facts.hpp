#pragma once

#include <bitset>
#include <iosfwd>
#include <istream>
#include <optional>
#include <string>
#include <vector>

#include "model_specs/hardware/device.hpp"
#include "model_specs/job/log_mark.hpp"
#include "model_specs/versions/stack.hpp"

namespace memplan {

// A size as a log prints it.
struct Figure {
  Bytes bytes = 0;
  Bytes rounding = 0;  // either way
};

// The caching allocator's message. It may have been cut off anywhere.
struct AllocatorMessage {
  Platform platform = Platform::cuda;
  std::optional<Figure> tried;
  std::optional<Bytes> total;
  std::optional<Bytes> free;
  std::optional<Bytes> allocated;
  std::optional<Bytes> cached;  // reserved and not allocated
  std::optional<Bytes> own_process;
  std::vector<Bytes> processes;  // that it lists by number; its own may be among them
  // Set if the process met its cap before the card was full. Then `total` and `free` are of its share.
  std::optional<Bytes> uncapped_total;
};

enum class Sign {
  // Errors that end a run.
  allocator_full,
  driver_full,
  disguised_full,  // A full card raises it, and it does not say so.
  invalid_argument,
  corrupt_size,
  weights_offloaded,
  no_room_for_cache,  // These three are vLLM's.
  cache_too_short,
  share_not_free,
  killed,
  loader_killed,
  container_limit,
  cpu_allocator_full,
  host_allocation,
  illegal_access,
  arithmetic_signal,
  other_signal,
  shared_memory,
  bus_error,
  shared_memory_transport,
  npu_kernel_fault,
  npu_still_in_use,
  kernel_assertion,
  loss_scale_spent,
  shared_card,  // by two ranks
  hung_up,
  // What may not have ended it, follows from an error elsewhere, or only hints at one.
  npu_driver_full,
  map_worker_died,
  loader_died,
  left_on_meta,  // accelerate has kept some weights off the devices.
  native_error,  // of CANN or of C++, with no exception in Python
  build_failed,
  port_taken,
  check_raised,  // The traceback is cut off before its last line.
  memory_named,  // in any words, a warning's too
  waited,
  terminated,
  told_to_stop,  // the launcher itself
  has_frames,
  cache_flushes,
  on_npu,
  // Frames of a traceback, and bars that had not reached their end.
  in_loading,
  in_preprocessing,
  in_device_setup,  // From here on, they are frames alone.
  in_optimizer,
  in_flat_partitions,
  in_training_step,  // From here to in_backward, the model is running.
  in_layer,
  in_attention,
  in_vision_tower,
  in_generation,
  in_loss,
  in_backward,
  in_evaluation,
  in_own_evaluation,  // a script's function with a name such as `run_eval`
  in_gathering_predictions,
  in_saving,
  in_pinning,
  in_model_with_3d_positions,
  count
};

struct ProgressBar {
  Count done = 0;
  Count total = 0;
};

// What a log says of its last run that failed.
struct LogFacts {
  static constexpr Count kStepsToSettle = 2;  // After them every buffer and the optimizer's state exist.

  std::bitset<static_cast<std::size_t>(Sign::count)> signs;  // frames only if they come shortly before the error
  std::optional<AllocatorMessage> message;                   // the first that has its figures
  std::optional<ProgressBar> progress;                       // of training, when it failed
  Count steps_logged = 0;                                    // at least, by the lines that give a loss
  bool was_evaluating = false;
  std::optional<Count> eval_batch;
  std::string exception;  // the first that does not follow from another, as the log has it
  Versions versions;
  LogMark trainer;     // empty if the log has no mark
  std::string device;  // as its driver names it
  std::optional<Count> ranks;
  std::string npu_driver_date;  // of the last EL0004, as 2025-01-28
  std::string time_out_date;

  bool has(Sign sign) const { return signs[static_cast<std::size_t>(sign)]; }
  void set(Sign sign) { signs.set(static_cast<std::size_t>(sign)); }
  Platform platform() const {
    return message ? message->platform : has(Sign::on_npu) ? Platform::ascend : Platform::cuda;
  }
  bool has_settled() const { return (progress ? progress->done : steps_logged) >= kStepsToSettle; }
  bool is_in_model() const {
    return has(Sign::in_layer) || has(Sign::in_attention) || has(Sign::in_loss) || has(Sign::in_vision_tower);
  }
  // A full bar may be that of one epoch, so the frames must not be those of a training step.
  bool has_ended_training() const {
    return progress && progress->done == progress->total && !is_in_model() && !has(Sign::in_training_step) &&
           !has(Sign::in_backward);
  }
  bool reports_full_device() const {
    return has(Sign::allocator_full) || has(Sign::driver_full) || has(Sign::disguised_full) ||
           has(Sign::npu_driver_full) || has(Sign::weights_offloaded);
  }
};

// One pass, in constant memory. It notes the versions of these libraries, and the first of the marks that it has.
LogFacts read_log(std::istream& log, const std::vector<std::string>& libraries, const std::vector<LogMark>& marks = {});

}  // namespace memplan
