#pragma once

#include <string>
#include <vector>

#include "model_specs/job/media.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

namespace memplan::swift {

// The variables that ms-swift reads, beside those that place the job.
const std::vector<std::string>& own_variables();

// The whole number that a variable holds.
Count variable_count(const Environment& environment, const std::string& name, Count fallback, Range range);

// From `max_pixels`, MAX_PIXELS, IMAGE_MAX_TOKEN_NUM and their like.
PictureLimits read_picture_limits(const Sources& sources);

// Whether ENABLE_AUDIO_OUTPUT keeps an Omni model's talker and speech decoder from being loaded.
bool leaves_out_speech(const Sources& sources);

// Whether the template runs the embeddings and the vision tower itself, before the model's forward pass.
bool is_embedded_ahead(const ModelSpec& model);

Media read_media(const Sources& sources);

}  // namespace memplan::swift
