#pragma once

#include "trainers/common/keys.hpp"

namespace memplan::swift::megatron {

// Among the other documents: how many tokens `new_special_tokens` adds, as `count`.
inline constexpr const char* kNewTokens = "new_special_tokens";

inline const KeyTable& train_keys() {
  static const KeyTable kKeys({"program"}, "swift/megatron");
  return kKeys;
}

}  // namespace memplan::swift::megatron
