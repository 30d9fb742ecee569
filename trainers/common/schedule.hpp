#pragma once

#include "model_specs/job/schedule.hpp"
#include "model_specs/job/sources.hpp"
#include "model_specs/versions/behaviour.hpp"
#include "support/fields.hpp"
#include "support/host.hpp"

namespace memplan {

// What a trainer's own keys do to the order of the samples.
struct OwnSampling {
  bool shuffles = true;
  const char* streaming_key = nullptr;  // if it is switched on
};

// It mirrors transformers' trainer.py, Trainer._get_train_sampler and set_initial_training_values.
Schedule read_schedule(const Sources& sources, const OwnSampling& own);

// The newest `checkpoint-N` in the folder, as trainer_utils.py, get_last_checkpoint, finds it. Empty if there is none.
std::string last_checkpoint(const std::string& folder, const Host& host);

}  // namespace memplan
