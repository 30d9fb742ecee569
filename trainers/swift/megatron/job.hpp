#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"

namespace memplan::swift::megatron {

inline constexpr Count kDefaultGlobalBatch = 16;

// The keys of swift/megatron/arguments/megatron_args.py, MegatronArguments, and what its trainer does with them.
Job read_job(const Sources& sources, Warnings& warnings);

}  // namespace memplan::swift::megatron
