#pragma once

#include <string>

#include "model_specs/job/sources.hpp"
#include "model_specs/versions/version.hpp"

namespace memplan::trl {

// What one command does in one release of TRL. The paths are inside the package.
struct Release {
  explicit Release(const Sources& sources)
      : command(sources.command), version(parse_version(sources.stack.versions.at("trl"))) {}

  bool since(Version first) const { return version >= first; }
  bool is(const char* name) const { return command == name; }
  // Of `sft`, `dpo`, `kto` and `reward`.
  bool since_by_command(Version sft, Version dpo, Version kto, Version reward) const {
    return since(is("sft") ? sft : is("dpo") ? dpo : is("kto") ? kto : reward);
  }

  bool has_command() const { return since_by_command({0, 8}, {0, 8}, {0, 13}, {0, 24}); }
  // cli.py, main, and later cli/commands/training.py.
  bool passes_launcher_keys() const { return since(is("sft") ? Version{0, 18} : Version{0, 29}); }

  // Defaults, in trainer/*_config.py.
  bool defaults_to_bf16() const { return since({0, 19}); }
  bool checkpoints_by_default() const { return since({0, 22}); }
  bool defaults_to_float32() const { return since({0, 27}); }

  // scripts/*.py, main. Before, the script of `kto` or `reward` drops the dtype, the attention and the quantization.
  bool passes_model_keys() const { return since_by_command({}, {}, {1, 8}, {1, 5}); }
  // Before, the script overwrites `model_init_kwargs`, or loads the model without them.
  bool passes_init_kwargs() const { return since({1, 14}) || (is("reward") && !passes_model_keys()); }
  // trainer/utils.py, create_model_from_path, gives one process `device_map="auto"`.
  bool maps_to_device() const { return since_by_command({1, 5}, {1, 5}, {1, 8}, {0, 26}); }
  // Before, the script loads a vision-language model as one that takes only text, or not at all.
  bool loads_towers() const { return since_by_command({0, 22}, {1, 5}, {1, 8}, kNever); }
  // The script of `kto` loads a second model even beside adapters.
  bool always_copies_reference() const { return is("kto") && !since({1, 8}); }
  // The script of `dpo` leaves the reference to the trainer, which loads it by `model_init_kwargs` alone.
  bool loads_reference_apart() const { return is("dpo") && since({0, 29}) && !since({1, 5}); }
  // The script sets `use_cache` to the opposite of `gradient_checkpointing`, and the trainer leaves it at that.
  bool caches_without_checkpoints() const { return !since(is("sft") ? Version{0, 22} : Version{0, 18}); }

  // trainer/*_trainer.py, __init__.
  bool avoids_reentry() const { return since({0, 28}); }
  bool reenters_under_zero3() const { return since(is("sft") ? Version{0, 28} : Version{1, 9}); }  // with adapters
  Count reward_outputs() const { return since({0, 26}) && !since({0, 29}) ? 2 : 1; }  // These leave out `num_labels`.
  bool fsdp_shards_reference() const { return since(is("dpo") ? Version{0, 16} : Version{1, 3}); }
  bool has_tiled_head() const { return since({1, 15}) && !is("reward"); }
  bool balances_experts() const { return since_by_command({1, 7}, {1, 8}, {1, 8}, kNever); }

  std::string command;
  Version version;
};

}  // namespace memplan::trl
