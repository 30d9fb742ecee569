#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model_specs/families/model.hpp"

namespace memplan {

// The built-in models of data/models.tsv.
std::vector<ModelSpec> catalog_models();
std::vector<std::string> catalog_names();

// Case, punctuation and the usual words for a fine-tuned variant are ignored.
// With an `owner`, only a model that this account publishes on the Hub.
std::optional<ModelSpec> find_in_catalog(const std::string& name, const std::string& owner = "");

// The id under which the Hub has the catalog model of this name; empty if the catalog has none.
std::string hub_id_of(const std::string& name);

}  // namespace memplan
