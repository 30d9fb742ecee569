#pragma once

#include <string>

#include "model_specs/families/model.hpp"
#include "support/errors.hpp"
#include "support/fields.hpp"

namespace memplan {

// Refuses a `model_type` that is not modelled, unless the user names a family that has all of its kinds of block.
const Family& assumed_family(const Fields& top, const std::string& assumed, Warnings& warnings);

// Refuses the model that the assumed family has read, if config.json has blocks that it lacks.
void check_assumed_blocks(const Fields& top, const ModelSpec& model);

}  // namespace memplan
