#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"

// What ms-swift's code does without being asked. The paths start in swift/, as release 4 has them.
namespace memplan::swift {

// The model with its dtype, quantization and the kernels that ms-swift puts in on an NPU.
ModelSpec as_loaded(ModelSpec model, const Sources& sources);

// Whether dataloader/shard.py loads the samples. The trainers for KTO and reward models keep the Trainer's loader.
bool has_own_loader(const Sources& sources, const Job& job);

// The scenario has its job, back end and model.
Recipe recipe_for(const Sources& sources, const Scenario& scenario);

}  // namespace memplan::swift
