#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model_specs/families/dtype.hpp"
#include "model_specs/hardware/device.hpp"
#include "model_specs/job/job.hpp"
#include "model_specs/job/parallelism.hpp"
#include "model_specs/job/sources.hpp"
#include "model_specs/versions/behaviour.hpp"
#include "support/fields.hpp"

// The keys of transformers' training_args.py, TrainingArguments, which every trainer inherits.

namespace memplan {

// The value that stands beside the option that the key names. The first is the default.
template <typename Value>
Value choose(const Fields& train, const std::string& key, const std::vector<std::pair<std::string, Value>>& options) {
  std::vector<std::string> names;
  names.reserve(options.size());
  for (const auto& option : options) names.push_back(option.first);
  return options[std::ranges::find(names, train.choice(key, names)) - names.begin()].second;
}

// `bf16` and `fp16`.
std::optional<DType> read_half_precision(const Fields& train, const Device& device, bool bf16_by_default);

// The batch sizes, and whether the job evaluates.
void read_batches(const Fields& train, Job& job, Warnings& warnings);

// The optimizer, and what the loop does between steps: saving, resuming and emptying the cache.
void read_loop(const Sources& sources, Job& job);

// What `gradient_checkpointing_kwargs` says; empty if it is not set.
std::optional<bool> asks_for_reentry(const Fields& train);

DataParallel read_ddp(const Fields& train, bool finds_unused_by_default);

}  // namespace memplan
