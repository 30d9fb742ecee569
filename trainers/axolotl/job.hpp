#pragma once

#include <optional>
#include <string>

#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

// The keys of utils/schemas/config.py, with the defaults that utils/config/__init__.py, normalize_config, fills in.
namespace memplan::axolotl {

// All but the back end and the recipe.
Job read_job(const Sources& sources, Warnings& warnings);

std::optional<DType> read_mixed_precision(const Sources& sources);

// That the weights are loaded as.
DType loaded_dtype(const Sources& sources);

// The kernel that the config names, in the words of transformers; empty if it names none.
std::string named_attention(const Fields& train);

// What core/builders/base.py hands to TrainingArguments about the order of the samples and the course of the run.
Document schedule_arguments(const Sources& sources);

}  // namespace memplan::axolotl
