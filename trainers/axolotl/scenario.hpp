#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::axolotl {

// What the documents mean to Axolotl.
Scenario read_scenario(const Sources& given);

// Pictures reach the model only through a processor.
bool takes_pictures(const Sources& sources);
PictureLimits read_picture_limits(const Sources& sources);

}  // namespace memplan::axolotl
