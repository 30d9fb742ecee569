#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "model_specs/families/blocks.hpp"
#include "model_specs/families/towers.hpp"
#include "model_specs/versions/version.hpp"

namespace memplan {

class Fields;
struct ModelSpec;

// The transformers releases from which a family's code works as today's does. `{}` means that it always has, as for any
// family that came after the change. Each names what changed in the family's modeling_*.py.
struct VersionLimits {
  // `*RotaryEmbedding.forward` computes its tables, where it had cached them for the whole context in each layer.
  Version computes_rotary_tables_since{};
  // `*Model.forward` computes them once for all layers.
  Version shares_rotary_tables_since{};
  // `*ForCausalLM.forward` no longer casts the logits to fp32.
  Version keeps_16_bit_logits_since{};
  // `*Attention.forward` calls an attention function, where there had been a class for each kernel.
  Version calls_attention_functions_since{};
  // FlashAttention-2 gets the key-value heads without `repeat_kv`.
  Version flash_takes_grouped_heads_since{};
  // `*DecoderLayer` is a GradientCheckpointingLayer, and no longer checkpointed by the model's loop.
  Version layers_checkpoint_themselves_since{};
  // `*ForCausalLM.forward` can be told to compute only the last tokens' logits. Most families got that at once.
  Version keeps_last_logits_since{4, 45};
  // The loop in `*Experts.forward` takes a view of each expert's weights, and no longer a copy.
  Version views_stacked_experts_since{};
  // `*ForConditionalGeneration.forward` calls the shared loss function, and no longer picks out the real tokens.
  Version shares_loss_since{};
  // Releases between the family's first and this one had other code for it, which is not modelled.
  Version modelled_since{};
  // `supports_gradient_checkpointing` is true.
  Version checkpoints_since{};
  // `*RMSNorm.forward` applies its weight before it narrows the result.
  Version weighs_norms_in_fp32_since{};
  // From the first release until the second, all kinds of layer share one pair of rotary tables, in the input's dtype.
  std::pair<Version, Version> has_plain_rotary_tables{};
  // Unlike those above, this one takes something away: the model can no longer be loaded with SDPA.
  Version refuses_sdpa_since = kNever;

  // The releases of Liger that add kernels to those in the family's Ecosystem (transformers/monkey_patch.py).
  Version liger_knows_it_since{};
  std::optional<Version> liger_adds_norms_in;
  std::optional<Version> liger_adds_mlp_in;
  std::optional<Version> liger_adds_rotary_in;  // for the vision tower too
};

// What other libraries have for a family.
struct Ecosystem {
  LigerParts liger;
  // For some, Liger's `cross_entropy` option replaces the modeling file's `CrossEntropyLoss`, which transformers'
  // shared loss function does not use (liger_kernel/transformers/monkey_patch.py).
  bool takes_liger_cross_entropy = true;
  FusedKernels ascend_kernels{.norms = true, .swiglu = true};  // that torch_npu has for its modules
  bool has_megatron_model = false;
  bool has_unsloth_model = false;  // written by hand (unsloth/models/loader.py, FastLanguageModel.from_pretrained)
  // The classes to wrap under FSDP, where `_no_split_modules` has named one that the model lacks.
  std::string_view fsdp_units;
  Version names_its_units_since{};  // in transformers
  std::string_view peft_targets;    // peft/utils/constants.py, TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
  // The PEFT that finds the family's experts even where transformers 5.5 and later no longer list it
  // (peft/utils/transformers_weight_conversion.py, _MODEL_TO_CONVERSION_PATTERN).
  Version peft_finds_experts_since{};
};

inline constexpr LigerParts kWholeLiger{.loss = true, .norms = true, .rotary = true, .mlp = true};

// One `model_type` of transformers.
struct Family {
  std::string_view type;
  Version first_release{};                  // of transformers that has it
  ModelSpec (*read)(const Fields& config);  // from the decoder's part of config.json
  VisionSpec (*read_tower)(const Fields& top) = nullptr;
  std::string_view defaults = "{}";                           // of its config class, where they are not Llama's
  std::vector<std::pair<const char*, const char*>> own_keys;  // each with Llama's name for it
  VersionLimits versions;
  Ecosystem ecosystem;
  // Reads the parts beside the decoder and the vision tower.
  void (*read_rest)(const Fields& top, ModelSpec& model) = nullptr;
  const char* root_key = nullptr;           // the section of config.json that is the model, if the whole is not
  const char* decoder_key = "text_config";  // the decoder's section in that
  // The families that its decoder may be of, the usual one first. `read` is then null.
  std::vector<std::string_view> decoders;
  bool casts_itself = false;              // Its own code takes the job's dtype, whatever the checkpoint has.
  bool passes_3d_positions = false;       // FlashAttention-2 gets position ids with a time, a height and a width.
  bool flash_takes_padded_cache = false;  // Others refuse right padding under FlashAttention-2 while they cache.
};

}  // namespace memplan
