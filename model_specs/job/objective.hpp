#pragma once

#include <variant>

#include "support/overloaded.hpp"
#include "support/units.hpp"

namespace memplan {

struct Supervised {};
struct Pretraining {};
struct Dpo {};
struct Kto {};
struct RewardModelling {};

// Nothing trains. The model answers with a KV cache, or is only loaded to have its adapter merged.
struct Chat {
  enum class Task { conversation, prediction, merging };

  Task task = Task::conversation;
  bool stays_on_host = false;
  Bytes largest_shard = 0;  // of the files that a merge writes
};

// What a job is for. It decides what a sample is; the recipe's Loss says what is computed from it.
using Objective = std::variant<Supervised, Pretraining, Dpo, Kto, RewardModelling, Chat>;

// Whether it trains on the next-token loss.
inline bool is_language_modelling(const Objective& objective) {
  return std::visit(
      Overloaded{[](Supervised) { return true; }, [](Pretraining) { return true; }, [](Dpo) { return false; },
                 [](Kto) { return false; }, [](RewardModelling) { return false; }, [](Chat) { return false; }},
      objective);
}

// Whether a sample has a chosen and a rejected side, which go through the model in one batch.
inline bool takes_pairs(const Objective& objective) {
  return std::visit(
      Overloaded{[](Supervised) { return false; }, [](Pretraining) { return false; }, [](Dpo) { return true; },
                 [](Kto) { return false; }, [](RewardModelling) { return true; }, [](Chat) { return false; }},
      objective);
}

}  // namespace memplan
