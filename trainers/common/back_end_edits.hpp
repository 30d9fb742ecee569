#pragma once

#include <string>
#include <vector>

#include "model_specs/job/settings.hpp"
#include "model_specs/job/sources.hpp"
#include "trainers/common/keys.hpp"

// Edits of the DeepSpeed and accelerate configs, which are the same under every trainer.

namespace memplan {

// Empty for a setting that is not DeepSpeed's or FSDP's.
std::string back_end_key_of(Setting setting);

void set_sharding(Sources& sources, const Sharding& sharding);
void set_zero_size(Sources& sources, Setting size, Count elements);
// Writes `auto` for the batch sizes in the DeepSpeed config, so that they follow the training config's.
void let_trainer_size_batches(Sources& sources);

std::vector<Change> changes_in_documents(const Sources& before, const Sources& after, const KeyTable& keys);

}  // namespace memplan
