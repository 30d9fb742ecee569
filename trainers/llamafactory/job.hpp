#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

// The keys of src/llamafactory/hparams/, with their defaults.

namespace memplan::llamafactory {

Lora read_lora(const Fields& train);

// All but the back end and the recipe. Refuses what the model or the device cannot run.
Job read_job(const Sources& sources, Warnings& warnings);

bool is_chat(const Sources& sources);

// Whether `enable_liger_kernel` reaches the model's family.
bool has_own_liger_switch(const ModelSpec& model);

// Among the other documents, if `tokenized_path` names data that are there.
inline constexpr const char* kTokenized = "tokenized";

// `pure_bf16`, under which nothing is widened to fp32.
bool is_pure_bf16(const Fields& train, const Job& job);

}  // namespace memplan::llamafactory
