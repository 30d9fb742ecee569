#pragma once

#include <string>
#include <vector>

#include "model_specs/job/job.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/models/causal_lm.hpp"

namespace memplan {

// Decides what trains by the names of modules, and adds the adapters (peft/tuners/tuners_utils.py,
// BaseTuner.inject_adapter). A name that the model lacks is a SettingError.
// The model with its `expert_breaks`. Names are matched as text, so a layer's number also picks the experts of that
// number.
ModelSpec with_expert_breaks(ModelSpec spec, const Job& job);

void apply_tuning(CausalLm& model, const Job& job, const Trainer& trainer);

bool mentions_any(const std::string& name, const std::vector<std::string>& parts);

// The last parts of the names of the linear layers that a trainer means by "all".
std::vector<std::string> linear_names(const CausalLm& model, const Job& job);

}  // namespace memplan
