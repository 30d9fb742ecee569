#pragma once

#include "model_specs/families/family.hpp"

namespace memplan {

// Whether Liger's `cross_entropy` option changes the family's loss.
bool takes_liger_cross_entropy(const Family& family);

}  // namespace memplan
