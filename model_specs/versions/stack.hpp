#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "model_specs/families/model.hpp"
#include "model_specs/versions/behaviour.hpp"

namespace memplan {

using Versions = std::map<std::string, std::string>;  // by library, as pip prints them

// In place of a version, for a library that is not installed.
inline constexpr const char* kNotInstalled = "none";

// The libraries that a job runs on.
struct Stack {
  enum class Origin { fresh_install, named, installed };

  Versions versions;
  Behaviour behaviour;
  Origin origin = Origin::fresh_install;
  std::set<std::string> known;        // whose versions are named, installed or pinned; the others are filled in
  bool has_released_trainer = false;  // It is known, and is a release whose keys are all listed.
  std::set<std::string> missing;      // that are known not to be installed

  bool is_at_least(const std::string& library, Version first) const {
    return parse_version(versions.at(library)) >= first;
  }
  // Whether the library's version only goes well with those that the user has named.
  bool is_guessed(const std::string& library) const { return origin == Origin::named && !known.contains(library); }
};

// The rows of data/releases.tsv, oldest first.
const std::vector<Versions>& contemporary_releases();

// With these versions in place of its own.
Stack pinned(Stack stack, const Versions& versions, const ModelSpec& model);

// The releases that validation/ traces, each as `major.minor`.
std::vector<std::string> traced_releases(const std::string& library);

// The releases of data/alternatives.tsv.
std::vector<std::string> alternative_releases(const std::string& library);

}  // namespace memplan
