#pragma once

#include <string>

namespace memplan {

// The best verdict that a job with the hazard can get. With `doubt`, it rests on a version that is only a guess.
enum class Severity { doubt, tight, crash };

inline constexpr const char* kLoadsAhead = "quantized_loading_peak";
inline constexpr const char* kSerialLoading = "HF_DEACTIVATE_ASYNC_LOAD";  // the variable that mends it
inline constexpr const char* kLentKeysLeak = "shared_keys_leak";

// A way in which a job fails, or needs more than is simulated, although its tensors fit. No plan adds one.
struct Hazard {
  std::string id;  // of its warning
  std::string message;
  Severity severity = Severity::crash;
};

}  // namespace memplan
