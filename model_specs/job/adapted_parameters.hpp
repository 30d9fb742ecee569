#pragma once

#include <string>
#include <vector>

#include "model_specs/families/model.hpp"
#include "model_specs/job/job.hpp"
#include "model_specs/versions/behaviour.hpp"

namespace memplan {

// The weights of a block of stacked experts that PEFT adapts as bare parameters, each with its adapter's rank or 0.
struct AdaptedParameters {
  Count router = 0;
  Count gate_up = 0;
  Count down = 0;
  std::vector<std::string> lost_targets;  // Linear layers with these names get no adapter, although they are named.
  bool names_half_of_pair = false;        // Of the gate and up projections only one is named, which PEFT refuses.

  bool any() const { return router + gate_up + down > 0; }
};

// What `Lora::parameters` names, and what PEFT makes of targets that had been linear layers in transformers 4
// (utils/transformers_weight_conversion.py, _convert_peft_config_moe). Throws a SettingError for what is not modelled.
AdaptedParameters adapted_parameters(const Job& job, const ModelSpec& model, const Behaviour& behaviour);

// Whether LoRA's targets name the embedding.
bool adapts_embedding(const Job& job, const ModelSpec& model);

}  // namespace memplan
