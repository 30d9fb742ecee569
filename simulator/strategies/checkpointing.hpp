#pragma once

#include "model_specs/job/job.hpp"
#include "simulator/models/causal_lm.hpp"

namespace memplan {

// Checkpoints the decoder's layers and the tower's blocks, as the job's recipe says.
void enable_checkpointing(CausalLm& model, const Job& job);

void enable_fsdp_checkpointing(CausalLm& model, const Fsdp& fsdp);

}  // namespace memplan
