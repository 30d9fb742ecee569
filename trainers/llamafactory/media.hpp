#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/media.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

namespace memplan::llamafactory {

// data/mm_plugin.py, MMPluginMixin._preprocess_image.
PictureLimits read_picture_limits(const Fields& train, const VisionSpec& tower);

bool takes_pictures(const Sources& sources);

// Whether the model cannot place pictures without `mm_token_type_ids`.
bool needs_token_types(const ModelSpec& model, const Stack& stack);

Media read_media(const Sources& sources, const Job& job);

}  // namespace memplan::llamafactory
