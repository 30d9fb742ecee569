#pragma once

#include "model_specs/job/media.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::own_script {

PictureLimits read_picture_limits(const Sources& sources);
Scenario read_scenario(const Sources& sources);

}  // namespace memplan::own_script
