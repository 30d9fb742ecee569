#pragma once

#include <array>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace memplan {

enum class Goal { speed, length, change };

// What `--allow` can admit. The first four change what is learned.
enum class Allowance { optimizer, lora, quantization, packing, fsdp, megatron };

inline constexpr std::array<std::string_view, 6> kAllowanceNames = {"optimizer", "lora", "quantization",
                                                                    "packing",   "fsdp", "megatron"};

constexpr std::string_view name_of(Allowance allowance) { return kAllowanceNames[static_cast<std::size_t>(allowance)]; }

// What the user asks of a plan.
struct Constraints {
  Goal goal = Goal::speed;
  std::vector<std::string> kept;  // keys that stay as they are
  bool needs_deepspeed = false;

  std::set<Allowance> allowed;

  bool allows(Allowance allowance) const { return allowed.contains(allowance); }
};

}  // namespace memplan
