#pragma once

#include <string>
#include <vector>

#include "model_specs/job/job.hpp"
#include "model_specs/job/request.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"
#include "support/document.hpp"
#include "support/host.hpp"

namespace memplan {

// Fixes whose wording only the trainer knows.
enum class Advice { on_misread_positions, on_all_linear_layers };

// A program that fine-tunes, as its users see it: its keys and their defaults, what its code does, and how it is
// started. The simulator and the planner know no trainer but through this. The implementations are in trainers/, and
// hold no state.
class Trainer {
 public:
  virtual ~Trainer() = default;

  virtual std::string id() const = 0;                   // in options
  virtual std::string name() const = 0;                 // in sentences
  virtual std::string package() const { return id(); }  // to pip, and among the stack's versions

  // Reading. `overrides` are the keys of the command line, which win over those of the `config`.

  virtual Sources read(const Request& request, const Document& config, const Document& overrides,
                       const Host& host) const = 0;
  // Throws an InputError for what the trainer refuses, and for what is not modelled.
  virtual Scenario resolve(const Sources& sources) const = 0;
  // These two answer even for documents that do not resolve on their present number of devices.
  virtual bool uses_megatron(const Sources& sources) const = 0;
  virtual Count fewest_ranks(const Sources& sources) const = 0;

  // Other releases that the trainer accepts and that may change the job's memory, each of one library.
  virtual std::vector<Versions> other_versions(const Sources& sources) const = 0;

  // Editing. Nothing is checked here: the edited documents are resolved again.
  virtual Sources apply(Sources sources, const Settings& settings) const = 0;
  // Completes documents that name a model, so that they train it on the trainer's demo data. What is set stays.
  virtual Sources made_starter(Sources sources, TuningMethod method, const Host& host) const = 0;
  // Leaves what the documents mean for memory alone, and makes them a job that the trainer starts.
  virtual Sources made_launchable(Sources sources, const Job& job) const = 0;
  virtual std::vector<Change> changes_between(const Sources& before, const Sources& after) const = 0;

  // Naming. The key is empty for a setting that the trainer does not offer.
  virtual std::string key_of(Setting setting) const = 0;
  virtual std::string advice(Advice topic) const = 0;
  // Whether `--keep` with the first key rules out a change of the second. A setting may have several spellings.
  virtual bool covers(const std::string& kept, const std::string& changed) const = 0;
  // Refuses a key that no plan could change and that the config does not have.
  virtual void check_kept(const std::string& kept, const Sources& sources) const = 0;

  // Launching.
  virtual std::vector<std::string> packages(const Sources& sources) const = 0;     // beside the trainer's own
  virtual std::vector<std::string> keys_to_add(const Sources& sources) const = 0;  // that memory does not depend on
  // The configs, requirements.txt and launch.sh, for `folder`.
  virtual std::vector<OutputFile> launch_files(const Sources& sources, const std::string& folder,
                                               const Host& host) const = 0;
};

inline Scenario resolve(const Sources& sources) { return sources.trainer->resolve(sources); }

inline Sources edited(const Sources& sources, const Settings& settings) {
  return sources.trainer->apply(sources, settings);
}
inline Sources launchable(const Sources& sources, const Job& job) {
  return sources.trainer->made_launchable(sources, job);
}
inline std::vector<Change> changes_between(const Sources& before, const Sources& after) {
  return before.trainer->changes_between(before, after);
}

}  // namespace memplan
