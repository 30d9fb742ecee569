#pragma once

#include <string>

#include "model_specs/families/model.hpp"
#include "model_specs/hardware/cluster.hpp"
#include "support/errors.hpp"
#include "trainers/common/config_folder.hpp"

namespace memplan {

// The model that `key` names: a folder with a config.json, a Hub id in the local caches, a catalog entry of that owner,
// a Hub id to download, or last a guess from the names in the path. `assumed_family` stands in for a model type that is
// not known.
ModelSpec find_model(const Fields& train, const std::string& key, const ConfigFolder& folder,
                     const Environment& environment, const std::string& assumed_family, Warnings& warnings);

}  // namespace memplan
