#pragma once

#include "simulator/strategies/engine.hpp"

namespace memplan {

std::unique_ptr<Engine> make_fsdp1(const TunedModel& model, const Job& job, const Fsdp& config, Count ranks);
std::unique_ptr<Engine> make_fsdp2(const TunedModel& model, const Job& job, const Fsdp& config, Count ranks);

}  // namespace memplan
