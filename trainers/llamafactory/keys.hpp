#pragma once

#include "trainers/common/keys.hpp"

namespace memplan::llamafactory {

// Those of keys.tsv, with those of TrainingArguments.
inline const KeyTable& train_keys() {
  static const KeyTable kKeys({"train"}, "llamafactory");
  return kKeys;
}

}  // namespace memplan::llamafactory
