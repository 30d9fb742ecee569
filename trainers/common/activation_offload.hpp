#pragma once

#include "model_specs/job/activation_offload.hpp"
#include "model_specs/versions/version.hpp"

namespace memplan {

// TRL's models/activation_offloading.py in this release, which Axolotl uses too.
inline ActivationOffload activation_offload_of_trl(Version trl) {
  const bool tracks_storages = trl >= Version{0, 25};
  return {.spares_weights = tracks_storages,
          .keeps_repeated = tracks_storages,
          .remembers_addresses = tracks_storages && trl < Version{1, 8},
          .compacts_views = trl >= Version{1, 4}};
}

}  // namespace memplan
