#pragma once

#include "trainers/common/transformers_trainer.hpp"

namespace memplan::own_script {

// A script of the user's own on transformers' Trainer. Nothing shows that a script is one, so the user has to say it.
const TransformersTrainer& trainer();

}  // namespace memplan::own_script
