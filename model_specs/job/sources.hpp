#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model_specs/hardware/cluster.hpp"
#include "model_specs/job/dataset.hpp"
#include "model_specs/job/launch.hpp"
#include "model_specs/versions/stack.hpp"
#include "support/errors.hpp"
#include "support/units.hpp"

namespace memplan {

class Trainer;

// The documents that a request names, as they were read. The planner edits these and resolves them again, so the files
// that it writes mean what it simulated.
struct Sources {
  const Trainer* trainer = nullptr;
  std::string command;  // of the trainer, where its config does not say what to run
  Document train;
  std::optional<Document> deepspeed;
  std::optional<Document> accelerate;
  std::optional<Document> fsdp_config;
  std::map<std::string, Document> others;  // under names that only the trainer knows
  Environment environment;
  Launch launch;
  std::vector<std::string> old_names;          // of keys, which `train` has under their present ones
  std::string checkpoint;                      // that the trainer finds and resumes from by itself
  std::shared_ptr<const ModelSpec> model;      // Shared, since the planner copies the sources for each candidate.
  std::shared_ptr<const ModelSpec> reference;  // if the config names one
  MediaRequest media;
  Stack stack;
  Cluster hardware;  // without what the environment decides
  std::optional<Bytes> margin;
  std::optional<Count> tokens;
  std::shared_ptr<const Dataset> data;
  std::vector<std::string> files;  // that were read, or may have been
  Warnings warnings;
};

}  // namespace memplan
