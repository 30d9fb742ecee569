#pragma once

#include <array>
#include <string>
#include <string_view>

#include "support/document.hpp"
#include "trainers/common/keys.hpp"

namespace memplan::trl {

inline constexpr std::array<std::string_view, 4> kCommands = {"sft", "dpo", "kto", "reward"};

// Of all commands.
const KeyTable& train_keys();

// The command that was given, or else the one whose keys the config has. Empty if neither says.
std::string command_of(const Document& train, const std::string& given);

}  // namespace memplan::trl
