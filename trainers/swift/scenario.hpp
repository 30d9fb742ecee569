#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::swift {

inline constexpr const char* kKtoAccumulation = "kto_accumulation_missing";  // a hazard

// What the documents mean to ms-swift.
Scenario read_scenario(const Sources& written);

}  // namespace memplan::swift
