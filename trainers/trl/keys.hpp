#pragma once

#include <string>

#include "support/document.hpp"
#include "trainers/common/keys.hpp"

namespace memplan::trl {

// Of both commands.
const KeyTable& train_keys();

// `sft` or `dpo`: the command that was given, or else the one whose keys the config has. Throws if neither says.
std::string command_of(const Document& train, const std::string& given);

}  // namespace memplan::trl
