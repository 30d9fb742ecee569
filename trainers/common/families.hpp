#pragma once

#include <string_view>

#include "model_specs/families/model.hpp"
#include "support/table.hpp"

namespace memplan {

// Whether a row of the table has this `habit`, and the model's family among its `types`.
bool lists_family(const Table& table, std::string_view habit, const ModelSpec& model);

// For a trainer that loads a reward model with transformers' AutoModelForSequenceClassification.
void require_classifier(const ModelSpec& model);

}  // namespace memplan
