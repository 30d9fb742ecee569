#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/media.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

namespace memplan::llamafactory {

// data/mm_plugin.py, MMPluginMixin._preprocess_image.
PictureLimits read_picture_limits(const Fields& train);

bool takes_pictures(const Sources& sources);

Media read_media(const Sources& sources, const Job& job);

}  // namespace memplan::llamafactory
