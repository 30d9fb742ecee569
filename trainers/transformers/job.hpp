#pragma once

#include "model_specs/job/job.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

namespace memplan::own_script {

// Where the script's code decides and no key says how, these take the usual choice that needs the most memory.
Job read_job(const Sources& sources, Warnings& warnings);
void load_model(const Fields& train, Scenario& scenario);

bool says_length(const Fields& train);
bool asks_for_flash_attention(const Fields& train);
Count quantized_bits(const Fields& train);  // 0 unless the script quantizes the weights

}  // namespace memplan::own_script
