#pragma once

#include <string_view>

#include "model_specs/versions/stack.hpp"
#include "trainers/common/versions.hpp"

namespace memplan::llamafactory {

// What depends on LLaMA-Factory's version. Each is read from the sources of 0.5.3 and later; older releases are taken
// to behave like that one. The paths start in src/llamafactory/.
struct Release {
  explicit Release(const Stack& stack) : version(parse_version(stack.versions.at("llamafactory"))) {}

  // model/loader.py, load_model: it passes `torch_dtype="auto"`, where it had passed the compute dtype.
  bool loads_checkpoint_dtype() const { return since({0, 9, 4}); }
  // model/patcher.py, patch_config, in 0.9.3: it passes the compute dtype even where FSDP loads on the host.
  bool names_dtype_under_fsdp() const { return since({0, 9, 3}); }
  // model/model_utils/quantization.py, configure_quantization: FP8 and MXFP4 checkpoints are widened as they load.
  bool dequantizes_checkpoints() const { return since({0, 9, 4}); }
  // model/adapter.py, _setup_lora_tuning: it refuses DoRA even on bitsandbytes' weights, since it compares the model's
  // quantization method with "bnb", where transformers says "bitsandbytes".
  bool refuses_quantized_dora() const { return since({0, 9, 3}); }
  // model/loader.py, load_model: it refuses a model with a Conv3d on torch 2.9.
  bool refuses_conv3d() const { return since({0, 9, 4}); }

  // model/model_utils/checkpointing.py, get_custom_gradient_checkpointing_func: a layer in which nothing trains runs
  // without a checkpoint, and only the first float argument is made to require a gradient.
  bool checkpoints_only_what_trains() const { return since({0, 9, 2}); }
  // The same file, _gradient_checkpointing_enable: it calls `enable_input_require_grads` only for a model with the old
  // checkpointing interface.
  bool leaves_embeddings_alone() const { return since({0, 7}); }
  // The same file, prepare_model_for_training: under accelerate's FSDP 2, checkpointing is never reentrant.
  bool fsdp2_forbids_reentry() const { return since({0, 9, 4}); }

  // model/model_utils/liger_kernel.py, apply_liger_kernel.
  bool has_liger() const { return since({0, 9}); }
  // model/model_utils/kv_cache.py, configure_kv_cache: the cache is off in training.
  bool turns_cache_off() const { return since({0, 9, 3}); }
  // model/model_utils/attention.py, configure_attn_implementation: gpt-oss gets FlashAttention-3, a kernel for Hopper.
  bool fuses_attention_sinks() const { return since({0, 9, 4}); }
  // model/patcher.py, patch_qwen3_5_forward: the delta rule gets fused kernels, and attention gets only one of the
  // position ids' three axes.
  bool patches_delta_rule() const { return since({0, 9, 5}); }

  // data/processor/supervised.py, PackedSupervisedDatasetProcessor: a packed row comes with its position ids.
  bool packs_positions() const { return since({0, 9, 3}); }
  // data/collator.py, SFTDataCollatorWith4DAttentionMask._unpad_packed_features.
  bool flattens_neat_packing() const { return since({0, 9, 5}); }
  // train/dpo/trainer.py, CustomDPOTrainer.concatenated_forward: it takes the labels out of the batch.
  bool dpo_keeps_labels_back() const { return since({0, 9, 4}); }
  // The same class's __init__: under FSDP it shards the reference model, which had stayed whole on each device.
  bool shards_reference_under_fsdp() const { return since({0, 9, 5}); }

  // launcher.py, launch (in 0.9.3 cli.py, main): under torchrun it sets PYTORCH_CUDA_ALLOC_CONF, unless OPTIM_TORCH=0.
  bool expands_segments() const { return since({0, 9, 3}); }
  // hparams/parser.py, read_args: `key=value` may follow the config.
  bool takes_overrides() const { return since({0, 9, 3}); }

  // The same function: it loads a YAML config with OmegaConf, which refuses a key that is set twice.
  bool refuses_repeated_keys() const { return since({0, 9, 4}); }
  // The same function: it hands `json.load` a path, which raises an AttributeError.
  bool misreads_json() const { return version == Version{0, 9, 5}; }
  // hparams/model_args.py: `trust_remote_code` is a key, where it had always been on.
  bool asks_before_remote_code() const { return since({0, 9, 2}); }
  // extras/constants.py, QuantizationMethod.
  const char* name_of_bitsandbytes() const { return since({0, 9, 3}) ? "bnb" : "bitsandbytes"; }
  // model/model_utils/attention.py, configure_attn_implementation: `fa2` is passed on for an NPU.
  bool offers_flash_on_ascend() const { return since({0, 9, 4}); }
  // webui/common.py, create_ds_config, and examples/deepspeed/: the stock files turn `overlap_comm` off.
  bool stock_files_wait_for_collectives() const { return since({0, 9, 4}); }
  // extras/constants.py, MCA_SUPPORTED_MODELS, and train/mca/.
  bool has_megatron() const { return since({0, 9, 4}); }

  // model/model_utils/moe.py, configure_moe: the experts' balancing loss is on even without `moe_aux_loss_coef`.
  bool always_balances_experts() const { return !since({0, 9, 3}); }
  // The same file, add_z3_leaf_module: it names one class of experts after another.
  bool marks_as_leaf(std::string_view experts_class) const;

  bool since(Version first) const { return version >= first; }

  Version version;
};

const TrainerReleases& known_releases();

}  // namespace memplan::llamafactory
