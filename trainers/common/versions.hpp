#pragma once

#include <map>
#include <string>
#include <vector>

#include "model_specs/families/model.hpp"
#include "model_specs/versions/stack.hpp"
#include "support/errors.hpp"
#include "support/host.hpp"
#include "trainers/common/requirement.hpp"

namespace memplan {

// A row of a trainer's releases.tsv.
struct TrainerRelease {
  std::string version;
  std::string beside;  // the transformers that goes with it
  std::map<std::string, Requirement> requirements;

  Requirement of(const std::string& library) const {
    return requirements.contains(library) ? requirements.at(library) : Requirement();
  }
};

// A trainer as one of the stack's libraries.
struct TrainerReleases {
  // Its releases.tsv is in the folder of the library's name, unless another is given.
  TrainerReleases(std::string library, std::vector<std::string> traced, const std::string& folder = "");
  // For a script of one's own, which has no releases but those of transformers, and accepts any library.
  static TrainerReleases of_transformers();

  // The last at or before the version, or else the first.
  const TrainerRelease& at(const std::string& version) const;

  std::string library;
  std::vector<std::string> traced;  // each as `major.minor`
  std::vector<TrainerRelease> all;  // oldest first

 private:
  TrainerReleases() = default;
};

// Those that --stack takes.
std::vector<std::string> stack_libraries();

// `named` is --stack. Without a trainer, transformers or torch in it, the stack is the installed one if the trainer is
// there, and else that of a fresh install. What is left out is filled in so that all can be installed together, with a
// trainer that is no older than `oldest`, which the config's keys need, if that can be.
Stack read_stack(const std::string& named, const TrainerReleases& trainer, Version oldest, const ModelSpec& model,
                 const Host& host);

// Replaces any earlier warnings about the versions.
void warn_of_versions(const Stack& stack, const TrainerReleases& trainer, Warnings& warnings);

// The releases of data/alternatives.tsv that could stand in for the stack's own.
std::vector<Versions> alternatives_to(const std::string& library, const Stack& stack, const TrainerReleases& trainer,
                                      const ModelSpec& model);

}  // namespace memplan
