#pragma once

#include <string>
#include <vector>

#include "model_specs/job/sources.hpp"
#include "trainers/common/keys.hpp"

namespace memplan::own_script {

// In `Sources::others`: the keys that the script is known to take as flags, and its flags that memplan does not read.
inline constexpr const char* kTaken = "taken flags";
inline constexpr const char* kPassed = "passed flags";

const KeyTable& train_keys();

// Takes the keys that no table has out of `train`, and returns them. Each must be named in `harmless`, or plainly name
// a file, a folder or the like; any other is refused, since only the script's code knows what it does.
Document take_unknown_keys(Document& train, const std::vector<std::string>& harmless);

// Whether the key reaches the script as a flag. Any other only describes what its code does.
bool is_flag(const Sources& sources, const std::string& key);

}  // namespace memplan::own_script
