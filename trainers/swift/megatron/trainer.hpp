#pragma once

#include <string>

#include "trainers/common/transformers_trainer.hpp"

namespace memplan::swift::megatron {

// ms-swift's second program. It has the id of the first, and keys and defaults of its own.
const TransformersTrainer& trainer();

// By the command, or without one by having more of the settings than the `other` trainer has.
bool is_meant(const std::string& command, const Document& train, const TransformersTrainer& other);

}  // namespace memplan::swift::megatron
