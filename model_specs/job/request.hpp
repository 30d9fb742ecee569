#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model_specs/job/launch.hpp"
#include "model_specs/job/media.hpp"
#include "support/units.hpp"

namespace memplan {

inline constexpr Count kMostRanks = 1 << 20;

// What the user asked for, before any file is read.
struct Request {
  std::string trainer;                 // empty unless the user or a pasted command names it
  std::string command;                 // of that trainer, if a pasted command names one
  std::string config;                  // may be empty
  std::vector<std::string> overrides;  // key=value
  std::string device;
  Count devices = 1;
  std::optional<Count> nodes;
  std::optional<double> device_memory_gib;
  std::optional<double> host_memory_gib;
  std::optional<double> network_gb_per_s;
  std::optional<double> margin_gib;
  std::optional<Count> tokens;
  std::vector<std::string> environment;  // NAME=VALUE
  std::string stack;
  std::string assumed_family;
  MediaRequest media;
  std::string lengths;  // these two are paths, and may be empty
  std::string accelerate;
  bool is_local = false;        // The device is that of this machine.
  bool counts_devices = false;  // else `devices` is the number that are visible, or the default

  Launch launch;
  std::vector<std::string> pasted_overrides;  // key=value, which `overrides` win over
  std::vector<std::string> accelerate_flags;  // key=value, which win over accelerate's config

  bool knows_devices() const { return counts_devices || launch.visible_devices || launch.names_processes; }
};

}  // namespace memplan
