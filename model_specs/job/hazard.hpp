#pragma once

#include <string>

namespace memplan {

// The best verdict that a job with the hazard can get. With `doubt`, it rests on a version that is only a guess.
enum class Severity { doubt, tight, crash };

// A way in which a job fails, or needs more than is simulated, although its tensors fit. No plan adds one.
struct Hazard {
  std::string id;  // of its warning
  std::string message;
  Severity severity = Severity::crash;
};

}  // namespace memplan
