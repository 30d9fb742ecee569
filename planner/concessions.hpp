#pragma once

#include <array>
#include <optional>

#include "planner/constraints.hpp"
#include "planner/outline.hpp"

namespace memplan {

// The job with one of the changes to what is learned. Empty where that means nothing for this job, or does not run.
// Quantized weights train only through adapters, so that change brings LoRA with it if the constraints allow that.
std::optional<Sources> conceded(const Sources& job, Allowance allowance, const Constraints& constraints);

// The job without a quantization that passes over its experts. That saves little, and rules out most ways to shard.
std::optional<Sources> without_idle_quantization(const Sources& job, const Constraints& constraints);

// Whether a plan with a concession should come before the best one without.
bool is_worth_conceding(const Outline& best, const Outline& conceding);

inline constexpr std::array kConcessions = {Allowance::optimizer, Allowance::lora, Allowance::quantization,
                                            Allowance::packing};

}  // namespace memplan
