#pragma once

#include <optional>

#include "model_specs/hardware/cluster.hpp"
#include "model_specs/versions/stack.hpp"
#include "support/document.hpp"
#include "support/errors.hpp"
#include "support/host.hpp"
#include "trainers/common/deepspeed.hpp"

namespace memplan {

// The config of `accelerate launch`. Refuses the back ends that are not modelled.
void check_accelerate(const Document& document, Warnings& warnings);

// The file that `accelerate config` has written, which the launcher reads unless it is given another. Empty if there is
// none.
std::string default_accelerate_config(const Host& host, const Environment& environment);

// The section of the config that has a key for this flag of FSDP, DeepSpeed or the parallelism; empty for any other.
std::string accelerate_section_of(const std::string& flag);

// `flags` are `key=value`.
Document with_flags(const std::optional<Document>& config, const std::vector<std::string>& flags);

// In older releases, a key in one of those sections wins over its flag.
void refuse_overruled_flags(const Document& config, const std::vector<std::string>& flags, const Stack& stack);

// Its precision holds where the training config names none.
void apply_mixed_precision(const Document& accelerate, Document& train);

// The DeepSpeed config that it names, or that accelerate makes of its keys.
std::optional<Document> deepspeed_of(const Document& accelerate, const Stack& stack, const ConfigFolder& folder,
                                     const DeepSpeedFinder& find);

}  // namespace memplan
