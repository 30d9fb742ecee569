#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

// The keys of mcore_adapter, through which LLaMA-Factory runs Megatron (train/mca/workflow.py).

namespace memplan::llamafactory {

inline constexpr const char* kAdditionalConfigs = "additional_configs";

// By USE_MCA, or by a key that only that back end takes.
bool asks_for_megatron(const Sources& sources);
void warn_of_megatron_keys(const Fields& train, Warnings& warnings);  // in a job that does not use it

// Also sets what the back end decides of the job. A layout that does not divide is refused with some that do.
Megatron read_megatron(const Sources& sources, Job& job, Warnings& warnings);

}  // namespace memplan::llamafactory
