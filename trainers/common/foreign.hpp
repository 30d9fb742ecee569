#pragma once

#include <span>
#include <string>

#include "model_specs/hardware/cluster.hpp"
#include "support/fields.hpp"
#include "trainers/common/keys.hpp"

// The trainers that are not modelled, which are refused by their own name.

namespace memplan {

// Empty unless foreign_programs.tsv lists the program.
std::string foreign_owner(const std::string& program);

void refuse_foreign_program(std::span<const std::string> words, const Environment& environment);

// `keys` are those of the modelled trainer that would read the settings otherwise.
void refuse_foreign_config(const Fields& train, const KeyTable& keys);

}  // namespace memplan
