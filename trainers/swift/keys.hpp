#pragma once

#include <string>

#include "model_specs/hardware/cluster.hpp"
#include "support/document.hpp"
#include "trainers/common/keys.hpp"

namespace memplan::swift {

// Of all three commands.
const KeyTable& train_keys();

// `sft`, `pt` or `rlhf`: the command that was given, or else `rlhf` if the config has one of its keys, and `sft` if
// not.
std::string command_of(const Document& train, const std::string& given);

// Adds the variables of the config's `ENV`, which yield to those that are set, and of `model_kwargs`, which do not.
void add_own_variables(const Document& train, Environment& environment);

}  // namespace memplan::swift
