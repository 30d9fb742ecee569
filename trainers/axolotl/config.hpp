#pragma once

#include <string>
#include <string_view>

#include "model_specs/job/request.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"
#include "trainers/common/keys.hpp"
#include "trainers/common/versions.hpp"

namespace memplan::axolotl {

inline constexpr const char* kLigerPlugin = "axolotl.integrations.liger.LigerPlugin";
inline constexpr const char* kCutPlugin = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin";
inline constexpr const char* kUnfrozen = "unfrozen_parameters";
inline constexpr const char* kSavedAdapter = "adapter";  // among the other documents

const KeyTable& train_keys();
const TrainerReleases& all_releases();

inline bool since(const Sources& sources, Version first) { return sources.stack.is_at_least("axolotl", first); }

// The release of TRL that the stack's Axolotl pins.
Version pinned_trl(const Sources& sources);

// Whether families.tsv lists the model's family under the habit.
bool has_habit(std::string_view habit, const ModelSpec& model);

bool has_plugin(const Fields& train, std::string_view plugin);

// Axolotl's parser drops each key that its release lacks, and a plugin's keys unless the plugin is listed. This does
// the same, and warns where that changes the memory.
Sources as_parsed(Sources sources);

}  // namespace memplan::axolotl
