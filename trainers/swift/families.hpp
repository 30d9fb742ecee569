#pragma once

#include <string_view>

#include "model_specs/families/model.hpp"
#include "model_specs/versions/stack.hpp"

namespace memplan::swift {

// Whether families.tsv lists the model's family under the habit. With a stack, the habit must have come by its release.
bool has_habit(std::string_view habit, const ModelSpec& model, const Stack* stack = nullptr);

}  // namespace memplan::swift
