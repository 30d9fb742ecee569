#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::swift {

// Each has a twin that ends in `_regex`.
inline constexpr const char* kFrozenNames = "freeze_parameters";
inline constexpr const char* kTrainedNames = "trainable_parameters";

// `max_length`, which is the model's context unless it is set; or `packing_length`, if that is longer.
Count read_cutoff(const Sources& sources);

// The outputs of the head that classifies sequences in place of the vocabulary's; 0 for a language model.
Count read_labels(const Sources& sources);

// All but the back end and the recipe, from documents that have their defaults written out.
Job read_job(const Sources& sources, Warnings& warnings);

}  // namespace memplan::swift
