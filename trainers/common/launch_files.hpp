#pragma once

#include <string>
#include <vector>

#include "model_specs/job/sources.hpp"
#include "support/host.hpp"
#include "trainers/common/keys.hpp"

namespace memplan {

// train.yaml, requirements.txt, ds_config.json and accelerate.yaml as far as the job has them, and the script as
// launch.sh; then what becomes of an earlier plan's files.
std::vector<OutputFile> plan_folder(const Sources& sources, const KeyTable& keys, const std::string& script,
                                    const std::string& folder, const Host& host);

// The keys whose values a pasted command left to the user's shell.
std::vector<std::string> unexpanded_keys(const Document& train);

// Liger's kernels are written in Triton, of which an NPU needs Ascend's own build.
void add_liger_packages(const Sources& sources, std::vector<std::string>& packages);

}  // namespace memplan
