#pragma once

#include "trainers/common/transformers_trainer.hpp"

namespace memplan::swift {

const TransformersTrainer& trainer();

}  // namespace memplan::swift
