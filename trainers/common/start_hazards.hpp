#pragma once

#include <string>
#include <vector>

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"
#include "trainers/common/keys.hpp"

namespace memplan {

// transformers 5 makes DeepSeek-V2's router a linear layer, and reads its weight past any adapter or quantization
// (modeling_deepseek_v2.py, DeepseekV2Moe.forward).
bool reads_router_weight_directly(const Scenario& scenario);

// What stops any trainer as it starts: a key, a model or a package that its versions lack.
void add_start_hazards(const Sources& sources, const KeyTable& keys, Scenario& scenario);

// The edit for one of those. Keys that are the trainer's own `switches` for speed or memory can simply go.
void mend_start_hazard(const std::string& id, const KeyTable& keys, const std::vector<std::string>& switches,
                       Sources& sources);

// Whether the stack's parser takes the key. One that is in no release is not ruled out.
bool stack_takes(const Stack& stack, const KeyTable& keys, const std::string& key);

// The first release of the library that has all of the config's keys.
Version oldest_release_for(const Document& train, const KeyTable& keys, const std::string& library);

}  // namespace memplan
