#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"
#include "support/fields.hpp"

// The keys of Megatron-Core's transformer/transformer_config.py, TransformerConfig, which trainers pass on by name.

namespace memplan {

class MegatronKeys {
 public:
  // `of` gives the section in which a key counts.
  explicit MegatronKeys(std::function<const Fields&(const char* key)> of) : of(std::move(of)) {}

  bool flag(const char* key, bool fallback = false) const { return of(key).flag(key, fallback); }
  Count size(const char* key, Count fallback = 1) const;  // of a group of ranks
  std::optional<Count> layers(const char* key) const;
  std::string choice(const char* key, const std::vector<std::string>& options) const {
    return of(key).choice(key, options);
  }

  std::function<const Fields&(const char* key)> of;
};

// But for the layers of the first and the last stage, which each trainer names in its own way.
ParallelLayout read_megatron_layout(const MegatronKeys& keys, bool cuts_experts_by_default);

// A key of a layout. A size of 1 and a flag that is off are the defaults.
struct LayoutKey {
  const char* name;
  Count value;
  bool is_flag;
};
std::vector<LayoutKey> keys_of_layout(const ParallelLayout& layout);

// Empty for a setting that is not Megatron's.
std::string megatron_key_of(Setting setting);

// A layout that does not divide is refused with some that do.
void refuse_megatron_layout(const MegatronKeys& keys, const Sources& sources, const Megatron& megatron,
                            Count accumulation);

FusedKernels::Loss megatron_loss_kind(bool is_fused, bool is_engines);

// `granularity` is the trainer's default.
void read_megatron_recomputation(const MegatronKeys& keys, const std::string& granularity, Megatron& megatron,
                                 Job& job);

// How many tokens the busiest rank's experts get, with a warning where nothing bounds that.
void read_experts_load(const MegatronKeys& keys, const Sources& sources, Megatron& megatron, Warnings& warnings);

}  // namespace memplan
