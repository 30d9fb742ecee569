#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::trl {

// TRL resizes no picture, so only the model's processor limits its size.
inline constexpr PictureLimits kPictureLimits{.most_image_pixels = Count{4096} * 4096};

// Whether the model and the settings let the dataset have images.
bool takes_pictures(const Sources& sources);

// What the documents mean to TRL.
Scenario read_scenario(const Sources& sources);

}  // namespace memplan::trl
