#pragma once

#include <optional>

#include "model_specs/hardware/cluster.hpp"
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

// `flags` are `key=value`.
Document with_flags(const std::optional<Document>& config, const std::vector<std::string>& flags);

// Its precision holds where the training config names none.
void apply_mixed_precision(const Document& accelerate, Document& train);

// The DeepSpeed config that it names, or that accelerate makes of its keys.
std::optional<Document> deepspeed_of(const Document& accelerate, const ConfigFolder& folder,
                                     const DeepSpeedFinder& find);

}  // namespace memplan
