#pragma once

#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

namespace memplan::swift {

// Among the other documents: the config that `fsdp` names, and the adapter_config.json of `adapters`.
inline constexpr const char* kFsdpFile = "fsdp";
inline constexpr const char* kAdapter = "adapter";

// That the weights are loaded as: `torch_dtype`, or else the checkpoint's.
DType loaded_dtype(const Sources& sources);

// As many micro-batches as make a global batch of 16, or one in the oldest releases.
Count default_accumulation(const Sources& sources);

// The documents as ms-swift hands them on to transformers' Trainer, with its own defaults written out.
Sources with_defaults(Sources sources);

}  // namespace memplan::swift
