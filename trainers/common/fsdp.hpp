#pragma once

#include <optional>

#include "model_specs/job/fsdp.hpp"
#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"
#include "trainers/common/config_folder.hpp"

namespace memplan {

// The section or the file that `fsdp_config` names, without the prefix that its keys may have.
std::optional<Document> find_fsdp_config(const Fields& train, const ConfigFolder& folder);

// From the Trainer's `fsdp` keys, and the launcher's config for what those leave open. Empty if neither asks for FSDP.
// It mirrors transformers' training_args.py, TrainingArguments._process_fsdp_args, and accelerate's utils/launch.py,
// prepare_multi_gpu_env.
std::optional<Fsdp> read_fsdp(const Sources& sources, Warnings& warnings);

// A reentrant checkpoint runs a backward pass of its own. If the layer is no unit, each such pass ends that of the unit
// around it (torch/distributed/fsdp/_runtime_utils.py, _post_backward_hook). The job has to use FSDP.
bool reenters_outer_unit(const Job& job);

// Whether FSDP 2 reshards after the forward pass, where a trainer hands this section to TrainingArguments.
// transformers 4 does not read the key, and 5 at first has another default (training_args.py, _process_fsdp_args).
bool reshards_by_trainer(const Fields& section, const Behaviour& behaviour);

}  // namespace memplan
