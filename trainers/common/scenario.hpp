#pragma once

#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

// Steps of `Trainer::resolve` that are the same for every trainer.

namespace memplan {

// With all that needs no reading, and a job that is still empty.
Scenario scenario_of(const Sources& sources);

// Puts the job on whichever of the two the documents ask for. Refuses a job that asks for two back ends.
void read_deepspeed_or_fsdp(const Sources& sources, Scenario& scenario);

// Of the trainer's `own` keys that matter to this job, and those of TrainingArguments, the ones that are not set.
std::vector<std::string> defaulted_keys(const Fields& train, const Job& job, std::vector<std::string> own);

// Says where adapters and quantization pass over a model's experts, which are most of its weights.
void warn_of_stacked_experts(Scenario& scenario);

}  // namespace memplan
