#pragma once

#include <memory>
#include <optional>
#include <string>

#include "model_specs/hardware/cluster.hpp"
#include "model_specs/job/dataset.hpp"
#include "model_specs/job/hazard.hpp"
#include "model_specs/job/job.hpp"
#include "model_specs/job/schedule.hpp"
#include "model_specs/versions/stack.hpp"
#include "support/errors.hpp"

namespace memplan {

class Trainer;

// What the documents mean together. It is all that the simulator sees.
struct Scenario {
  const Trainer* trainer = nullptr;
  std::string config;  // names the training config in messages
  ModelSpec model;
  Job job;
  Cluster cluster;
  Stack stack;
  std::optional<Count> tokens;  // of every sample; else the worst batch that the cutoff allows
  Warnings warnings;
  std::vector<Hazard> hazards;       // that the trainer knows of
  std::vector<std::string> assumed;  // the keys that matter to memory and took a default
  Media media;
  std::optional<ModelSpec> reference;  // if it is a model of its own

  std::shared_ptr<const Dataset> data;  // if the lengths are known
  Schedule schedule;                    // read only then, but for `evaluates_first`

  Count replicas() const { return cluster.ranks / job.ranks_per_model(); }    // that reduce their gradients together
  Count data_ranks() const { return cluster.ranks / job.ranks_per_batch(); }  // that get batches of their own
  Count longest_sample() const;                                               // of those that it trains on
  // The limit on a sample's length with these batches, which keeps every byte count within 64 bits.
  Count longest_supported() const;

  Count longest_useful() const;  // the model's context, unless the cutoff is longer
  bool computes_in_16_bits() const;
  bool stacks_experts() const {
    return model.stacks_experts(stack.behaviour.experts != ExpertsAre::looped_over_modules);
  }
  std::string key_of(Setting setting) const;
};

// Of the pipeline; 0 without one.
inline Count stage_of(Count rank, const Scenario& scenario) {
  return scenario.job.megatron() ? rank / (scenario.cluster.ranks / scenario.job.megatron()->layout.pipeline) : 0;
}

}  // namespace memplan
