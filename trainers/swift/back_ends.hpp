#pragma once

#include <optional>
#include <string>

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"
#include "trainers/common/config_folder.hpp"

namespace memplan::swift {

// One of the configs that `deepspeed` knows by name, such as `zero2`.
std::optional<Document> stock_zero(const std::string& name, const Stack& stack);

// What `fsdp` holds or names, in the releases where that is a whole config.
std::optional<Document> find_fsdp_file(const Sources& sources, const ConfigFolder& folder);

// Whether a launcher starts the job, even if only as one rank.
bool is_distributed(const Sources& sources);

// Puts the job on DDP, DeepSpeed or FSDP, and splits its samples among `sequence_parallel_size` ranks.
void read_back_ends(Sources sources, Scenario& scenario);

}  // namespace memplan::swift
