#pragma once

#include "trainers/common/transformers_trainer.hpp"

namespace memplan::axolotl {

const TransformersTrainer& trainer();

}  // namespace memplan::axolotl
