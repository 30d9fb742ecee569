#pragma once

#include "model_specs/versions/stack.hpp"
#include "trainers/common/versions.hpp"

namespace memplan::swift {

inline constexpr const char* kPackage = "ms-swift";

const TrainerReleases& all_releases();

// What depends on ms-swift's version. Each is read from the last release of every series from 3.0 on. The paths are
// those of release 4, and start in swift/.
struct Release {
  explicit Release(const Stack& stack) : version(parse_version(stack.versions.at(kPackage))) {}

  bool since(Version first) const { return version >= first; }

  // cli/main.py, parse_yaml_args. From 3.10 to 4.0 it takes `--config`, and before that only flags.
  bool takes_config_first() const { return since({4, 1}); }
  // trainers/arguments.py: by default it accumulates up to a global batch of 16, where it had not accumulated.
  bool accumulates_by_default() const { return since({3, 2}); }
  // arguments/base_args/data_args.py: `split_dataset_ratio` was 0.01 by default.
  bool splits_by_default() const { return !since({3, 6}); }
  // config/zero*.json.
  bool overlaps_communication() const { return !since({3, 2}); }
  // arguments/sft_args.py, _init_fsdp: `fsdp` names a whole config, where it had been transformers' own key.
  bool reads_fsdp_file() const { return since({3, 12}); }
  // arguments/sft_args.py, __post_init__: by default a frozen vision tower has no checkpoints, and any other has.
  bool checkpoints_tower_that_trains() const { return since({4, 1}) && !since({4, 5}); }

  // trainers/mixin.py, _fix_gradient_checkpointing: under DDP, checkpoints are not reentrant by default.
  bool avoids_reentry_under_ddp() const { return since({3, 6}); }
  // The same file, _prepare_gradient_checkpointing: the KV cache is off even without checkpoints.
  bool turns_cache_off() const { return since({3, 2}); }
  // The same function calls `patch_frozen_module`, so that a frozen vision tower runs outside autograd.
  bool detaches_frozen_tower() const { return since({4, 6}); }
  // The same file, get_use_logits_to_keep.
  bool selects_logits() const { return since({3, 5}); }
  bool selects_logits_beside_pictures() const { return since({4, 2}); }
  // trainers/utils.py, per_token_loss_func.
  bool has_per_token_loss() const { return since({3, 8}); }
  // loss_scale/base.py: weights that are all 0 or 1 only mask the labels.
  bool masks_for_binary_scales() const { return since({4, 0}); }
  // rlhf_trainers/rlhf_mixin.py, get_per_token_logps, in place of the code of TRL's trainers.
  bool scores_dpo_itself() const { return since({3, 5}); }
  bool scores_kto_itself() const { return since({3, 9}); }
  // tuners/peft.py, _cast_adapter_dtype_hook: PEFT no longer widens adapters that have a `lora_dtype`.
  bool keeps_adapter_dtype() const { return since({4, 5}); }

  // dataset/packing.py and dataloader/shard.py. Packed samples have had their own positions since then.
  bool packs_and_deals_samples() const { return since({3, 3}); }
  // sequence_parallel/sequence_parallel.py, which replaced two older forms.
  bool has_ring_attention() const { return since({3, 9}); }
  // sequence_parallel/utils.py, ChunkedCrossEntropyLoss.backward.
  bool overwrites_chunked_logits() const { return !since({4, 6}); }
  // model/npu_patch/fsdp.py: on an NPU, FSDP 2 first casts the whole model to fp32.
  bool widens_for_fsdp_on_npu() const { return since({4, 0}); }

  Version version;
};

}  // namespace memplan::swift
