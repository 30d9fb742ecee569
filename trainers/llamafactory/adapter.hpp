#pragma once

#include <optional>

#include "model_specs/job/job.hpp"
#include "trainers/common/config_folder.hpp"

// An adapter that was saved by an earlier run, and that `adapter_name_or_path` names.
namespace memplan::llamafactory {

// Its adapter_config.json. Empty if none is named, or, with a warning, if it is not here.
std::optional<Document> find_adapter(const Fields& train, const ConfigFolder& folder, bool is_chat, Warnings& warnings);

// Training goes on with the last adapter, whose settings then hold. All others are merged into the weights.
void apply_adapter(const Fields& train, const std::optional<Document>& adapter, const ModelSpec& model, Job& job);

}  // namespace memplan::llamafactory
