#pragma once

#include "simulator/strategies/engine.hpp"

namespace memplan {

// accelerate's wrapper of a model's forward pass.
ModelOutput run_under_autocast(const TunedModel& model, std::optional<DType> dtype, const Batch& batch);

// PyTorch under accelerate: autocast, and DDP if there are several ranks.
std::unique_ptr<Engine> make_plain_engine(const TunedModel& model, const Job& job, Count ranks);

std::unique_ptr<Predictor> make_plain_predictor(const TunedModel& model, const Job& job);

}  // namespace memplan
