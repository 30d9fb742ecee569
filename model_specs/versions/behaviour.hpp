#pragma once

#include "model_specs/families/blocks.hpp"

namespace memplan {

struct ModelSpec;
struct Stack;

enum class RotaryTablesAre { shared, made_by_each_layer, cached_by_each_layer };

enum class ExpertsAre { grouped, looped_over_slices, looped_over_modules };
// A dense mask spans all of a batch's patches. One without a batch dimension rules out SDPA's fused kernels.
enum class TowerMask { none, dense, dense_without_batch };
// `held` keeps each broadcast product in a variable until the layer returns.
enum class MambaProducts { held, broadcast, einsum };
enum class IndexMask { added, combined, chosen_alone };
enum class Fsdp2Widens { all_weights, nothing, what_trains };

// What depends on a library's version, so that the simulator compares no versions itself. Each comment says what holds
// when its field is true. The defaults are those of transformers 5.6, and behaviour.cpp has the version boundaries.
// Look for a cited function in a release for which the field is true. A file of Llama or Qwen stands for every
// family's.
struct Behaviour {
  // transformers

  // The default optimizer is fused AdamW, which makes no temporary tensors (training_args.py, TrainingArguments.optim).
  bool fuses_adamw_by_default = true;
  // The loader allocates and frees one large tensor, whose segment the weights then share (modeling_utils.py,
  // caching_allocator_warmup).
  bool loader_warms_up_allocator = true;
  // In a distributed job that tensor is smaller, as if tensor parallelism cut the weights (the same file,
  // get_total_byte_count).
  bool warm_up_counts_shards = true;
  // The model casts the logits to fp32, which frees the 16-bit copy (modeling_llama.py, LlamaForCausalLM.forward).
  bool model_upcasts_logits = false;
  // The loss copies the logits to shift them by one token. Later releases shift the labels (loss/loss_utils.py,
  // ForCausalLMLoss).
  bool loss_shifts_logits = false;
  // All layers share one float mask (modeling_llama.py, LlamaModel._update_causal_mask). Later releases make a boolean
  // mask for each kind of layer (masking_utils.py, create_causal_mask).
  bool masks_are_additive = false;
  // A `sliding_window` in the config forces a mask on long rows, even where `use_sliding_window` is off
  // (modeling_qwen2.py, Qwen2Model.forward and later Qwen2Model._update_causal_mask).
  bool declared_window_is_always_on = false;
  // The attention module runs the kernel itself, and does not call an attention function (modeling_llama.py,
  // LlamaSdpaAttention.forward).
  bool attends_inline = false;
  // The keys and values are copied for every query head before FlashAttention-2 gets them (modeling_qwen2.py,
  // Qwen2FlashAttention2.forward).
  bool flash_repeats_heads = false;
  // Without a mask, SDPA gets the key-value heads unrepeated (integrations/sdpa_attention.py, use_gqa_in_sdpa).
  bool sdpa_takes_grouped_heads = true;
  // SDPA gets the query, key and value without contiguous copies (integrations/sdpa_attention.py,
  // sdpa_attention_forward).
  bool sdpa_takes_strided_heads = true;
  // On Ascend, SDPA still gets the key-value heads repeated (the same file, use_gqa_in_sdpa).
  bool ascend_repeats_heads = false;
  // On Ascend, a float mask is made boolean, so that the fused kernel takes it (the same file, sdpa_attention_forward).
  bool ascend_gets_boolean_masks = true;
  // Whether the model computes the cosines and sines once for all layers, or each layer computes or caches its own
  // (modeling_qwen2.py, Qwen2RotaryEmbedding.forward).
  RotaryTablesAre rotary_tables = RotaryTablesAre::shared;
  // transformers can use PyTorch's SDPA on CUDA (utils/import_utils.py, is_torch_sdpa_available, in 4.x).
  bool has_sdpa = true;
  // It can use SDPA on Ascend, where the same function later accepts torch 2.1.0 as well.
  bool ascend_has_sdpa = true;
  // The family has no SDPA, which cannot cap its scores (modeling_gemma2.py, Gemma2PreTrainedModel._supports_sdpa).
  bool family_refuses_sdpa = false;
  // Positions with three axes are joined into one table once, and not in each layer (modeling_qwen2_vl.py,
  // Qwen2VLRotaryEmbedding.recomposition_frequencies).
  bool joins_rotary_axes_once = false;
  // Interleaved pairs are rotated where they lie, without a reordered copy (modeling_deepseek_v3.py,
  // apply_rotary_pos_emb_interleave).
  bool rotates_pairs_in_place = false;
  // Latent attention caches the narrow states, and copies the key together from them afterwards (the same file,
  // DeepseekV3Attention.expand_kv).
  bool expands_latents_late = false;
  // Whether the experts run in grouped products (integrations/moe.py, grouped_mm_experts_forward), in a loop over
  // slices of stacked weights (modeling_qwen2_moe.py, Qwen2MoeExperts.forward), or in a loop over separate modules (the
  // same file in 4.x, Qwen2MoeSparseMoeBlock.forward).
  ExpertsAre experts = ExpertsAre::grouped;
  // The loop over stacked experts indexes their weights with a tensor, and so saves a copy of each
  // (modeling_qwen3_vl_moe.py, Qwen3VLMoeTextExperts.forward).
  bool experts_copy_weights = false;
  // The grouped products' tokens are copied for each of their experts, and again to sort them. Later releases do both
  // in one copy (integrations/moe.py, grouped_mm_experts_forward).
  bool experts_copy_tokens_twice = false;
  // That function frees each projection once the next is made, and holds the last one to its end.
  bool experts_reuse_variables = true;
  // It also blanks the rows of other ranks' experts, so backward copies their gradient.
  bool experts_mask_outputs = true;
  // It blanks them in its input as well.
  bool experts_mask_inputs = false;
  // It blanks them in a copy of each projection.
  bool experts_mask_projections = false;
  // It adds the biases in place (the same file, _grouped_linear).
  bool experts_add_bias_in_place = false;
  // It puts the results back in order first, and then weighs and sums them in chunks (the same file, _weighted_sum).
  bool experts_weigh_in_chunks = false;
  // DeepSeek-V2's router is no linear layer either (modeling_deepseek_v2.py, DeepseekV2TopkRouter).
  bool routers_are_never_linear = false;
  // The routers that compute in fp32 keep their weights so (modeling_deepseek_v3.py, `_keep_in_fp32_modules_strict`).
  bool routers_stay_in_fp32 = false;
  // The balancing loss goes through the layers one at a time, and only counts the choices (modeling_mixtral.py,
  // load_balancing_loss_func).
  bool balances_layer_by_layer = false;
  // A router keeps its logits apart from their softmax, so a cast of the scores to the logits' dtype narrows them
  // (modeling_qwen3_moe.py, Qwen3MoeTopKRouter.forward).
  bool routers_keep_logits = true;
  // The mask that keeps images apart in the vision tower (modeling_qwen2_vl.py, VisionSdpaAttention.forward). Later
  // releases need none, since they attend to each image in turn (the same file, VisionAttention.forward).
  TowerMask tower_mask = TowerMask::none;
  // The hook that makes the embeddings' output require a gradient is also put on the vision tower's patch embedding
  // (modeling_utils.py, PreTrainedModel.enable_input_require_grads).
  bool tower_input_requires_grad = true;
  // To count the image tokens, the model indexes the embeddings with a mask, which makes a copy (modeling_qwen2_vl.py,
  // Qwen2VLModel.get_placeholder_mask).
  bool counts_image_tokens_by_indexing = true;
  // The learned positions of the tower are weighted in fp32 and summed in one step (modeling_qwen3_vl.py,
  // Qwen3VLVisionModel.forward).
  bool tower_sums_positions_in_fp32 = false;
  // The model holds the tower's outputs while the decoder runs, and joins the deep ones in a copy (the same file,
  // Qwen3VLModel.forward, `mm_encoder_outputs`).
  bool holds_tower_outputs = false;
  // It returns them beside the logits (the same file, `image_outputs`).
  bool returns_tower_outputs = false;
  // The KV cache copies even the first keys and values, by joining them to empty tensors (cache_utils.py,
  // DynamicLayer.update).
  bool cache_copies_states = true;
  // Both of those have the keys' dtype (the same file, DynamicLayer.lazy_initialization).
  bool cache_widens_values = true;
  // Gemma 1 and 2 scale the embeddings inside that module, as Gemma 3 does (modeling_gemma2.py,
  // Gemma2TextScaledWordEmbedding).
  bool gemma_embedding_scales = true;
  // Models with the gated delta rule have a cache class that makes no such copy (modeling_qwen3_next.py,
  // Qwen3NextDynamicCache.update).
  bool hybrids_have_own_cache = false;
  // Their gated norm is plain PyTorch even with flash-linear-attention, their convolution is a function of the weight,
  // and a lone sample's padding is blanked too (the same file, Qwen3NextGatedDeltaNet).
  bool delta_net_calls_functions = false;
  // The rule's fallback solves a triangular system, where it had looped over the rows (the same file,
  // torch_chunk_gated_delta_rule).
  bool delta_rule_solves_triangles = false;
  // The rule gets the query and key without a copy for each value head (Qwen3NextGatedDeltaNet.forward).
  bool delta_rule_takes_grouped_heads = false;
  // That forward slices the rule's inputs and joins its one result, which copies the result and their gradients.
  bool delta_net_splits_sequence = false;
  // SDPA gets heads past 256 channels, or with narrower values, repeated (integrations/sdpa_attention.py,
  // use_gqa_in_sdpa).
  bool sdpa_repeats_wide_heads = false;
  // How Mamba 2 contracts its chunks without its kernels (modeling_nemotron_h.py, NemotronHMamba2Mixer.torch_forward,
  // and later mamba2_chunk_scan).
  MambaProducts mamba_products = MambaProducts::held;
  // Sparse attention's mask is a float one added to the causal mask, a boolean one combined with it, or made from the
  // chosen tokens alone (modeling_glm_moe_dsa.py, GlmMoeDsaAttention.forward).
  IndexMask index_mask = IndexMask::added;
  // Gemma 4's router takes its softmax in fp32 (modeling_gemma4.py, Gemma4TextRouter.forward).
  bool scaled_router_widens = false;
  // Its tower finds the positions' embeddings by a product with one-hot rows (the same file,
  // Gemma4VisionPatchEmbedder._position_embeddings).
  bool tower_spells_out_positions = true;
  // For its per-layer embeddings, it reads the padding's row from the embedding's weight (the same file,
  // Gemma4Model.forward).
  bool reads_padding_row = true;
  // Mistral's tower keeps the rotary frequencies of each place in its largest picture, and a copy of them
  // (modeling_pixtral.py, PixtralRotaryEmbedding).
  bool tower_caches_frequencies = true;
  // These three are the family's VersionLimits of like name.
  bool family_shares_loss = true;
  bool family_checkpoints = true;
  bool family_weighs_norms_in_fp32 = true;
  bool family_has_plain_rotary_tables = false;
  // Liger's loss makes no logits in evaluation either (trainer.py, Trainer.prediction_step, `skip_logits`).
  bool evaluation_skips_logits = false;
  // Generation computes logits for the prompt's last token only (generation/utils.py, GenerationMixin.generate).
  bool prefill_keeps_last_logits = true;
  // Under 8-bit AdamW, the embeddings' optimizer state stays in fp32 (trainer.py, Trainer.create_optimizer).
  bool embeddings_keep_fp32_state = true;
  // Under ZeRO-3, saving an adapter gathers the frozen weights on rank 0's host too (trainer.py, Trainer.save_model).
  bool saving_gathers_frozen_weights = false;
  // A resumed run takes its batch size from the checkpoint, whatever the config says (trainer.py, Trainer.train).
  bool resumes_with_saved_batch = false;
  // FlashAttention fails for every model without attention sinks, since it casts sinks that are None
  // (integrations/flash_attention.py, flash_attention_forward).
  bool flash_attention_crashes = true;
  // FlashAttention-2 takes one sample's 3D position ids for three packed samples, and reads past the batch's end
  // (modeling_flash_attention_utils.py, _is_packed_sequence).
  bool flash_misreads_3d_positions = false;
  // The Trainer sets ACCELERATE_USE_FSDP, so the loader knows of FSDP even without accelerate's launcher
  // (training_args.py, TrainingArguments.__post_init__).
  bool trainer_announces_fsdp = false;
  // The Trainer reads `version` in `fsdp_config` (training_args.py, TrainingArguments._process_fsdp_args).
  bool trainer_reads_fsdp_version = true;
  // It hands the strategy over as `reshard_after_forward`. FSDP 2 follows that, and for FSDP 1 accelerate prefers its
  // own `sharding_strategy` (there too, and accelerate's accelerator.py, Accelerator.prepare_model).
  bool trainer_passes_strategy_as_resharding = true;
  // It takes FSDP 2, the wrapping of each layer and a whole state dict unless `fsdp_config` says otherwise, whatever
  // accelerate's config says (training_args.py, TrainingArguments._process_fsdp_args).
  bool trainer_defaults_to_fsdp2 = false;
  // A weight is read to the device, and goes to the host and back to be made 8-bit (integrations/bitsandbytes.py,
  // Bnb8bitQuantize.convert).
  bool int8_weights_arrive_twice = true;
  // Threads read weights to the device while the first are still being quantized (core_model_loading.py,
  // convert_and_load_state_dict_in_model).
  bool loads_ahead_of_quantizing = false;
  // Under FSDP, the loader moves each weight back to the host once it is quantized (modeling_utils.py,
  // _load_state_dict_into_meta_model).
  bool fsdp_unloads_quantized = false;
  // Each layer checkpoints its own call, so FSDP 1 wraps the checkpoint and is not wrapped by it (modeling_layers.py,
  // GradientCheckpointingLayer.__call__).
  bool layers_checkpoint_themselves = true;
  // It checkpoints only its `forward`, so the hooks of ZeRO-3 and FSDP 2 on the layer do not run again in a
  // recomputation (the same class, __init_subclass__).
  bool checkpoints_inside_hooks = false;
  // modeling_utils.py, PreTrainedModel.gradient_checkpointing_enable: before 5.0, `use_reentrant` defaults to true.
  bool checkpoints_reenter_by_default = false;
  // modeling_utils.py, PreTrainedModel.from_pretrained: from 5.0, no dtype means the checkpoint's, and not float32.
  bool keeps_checkpoint_dtype_by_default = true;
  // The Trainer asks for a sampler that shuffles with the seed plus the epoch's number (accelerate's data_loader.py,
  // SeedableRandomSampler.__iter__).
  bool seeds_each_epoch = true;
  // That sampler has a seed of its own, if one is given (trainer.py, Trainer.create_accelerator_and_postprocess).
  bool reads_data_seed = true;
  // An epoch's last batch always ends an optimizer step, which may then have fewer micro-batches (trainer.py,
  // Trainer._inner_training_loop).
  bool epochs_end_steps = true;
  // Such a short step counts towards the length of the run (trainer.py, Trainer.set_initial_training_values).
  bool counts_short_steps = true;

  // torch

  // SDPA's memory-efficient kernel takes a mask. Earlier releases fall back to the math kernel (sdp_utils.cpp,
  // use_mem_efficient_attention).
  bool efficient_kernel_takes_mask = true;
  // The CUDA context takes more memory. This comes from measurements, which model_specs/data/overheads.tsv cites.
  bool has_larger_context = false;
  // AdamW adds epsilon to its denominators in a second set of temporary tensors (optim/adamw.py, _multi_tensor_adamw).
  bool foreach_divides_into_copy = false;
  // AdamW's CUDA kernel counts elements in 32 bits, which a large ZeRO partition overflows (fused_adam_utils.cuh,
  // FusedAdamMathFunctor).
  bool adamw_indexes_in_32_bits = false;

  // torch has FSDP 2, and accelerate can set it up (accelerate's utils/fsdp_utils.py, fsdp2_prepare_model).
  bool has_fsdp2 = true;
  // FSDP 2 frees even the root unit's gathered weights after the forward pass, if it is asked to reshard
  // (distributed/fsdp/_fully_shard/_fsdp_state.py, FSDPState._lazy_init).
  bool fsdp2_reshards_root = true;

  // accelerate

  // Under FSDP 2, the forward pass runs under autocast and returns fp32 (accelerator.py, Accelerator.prepare_model).
  bool fsdp2_autocasts = false;
  // Which weights FSDP 2 casts to fp32 under mixed precision (utils/fsdp_utils.py, fsdp2_prepare_model). One release
  // assigns the cast to its loop's variable, and so changes nothing.
  Fsdp2Widens fsdp2_widens = Fsdp2Widens::all_weights;
  // Where only the first rank reads the weights, the others drop theirs before that cast (the same function).
  bool fsdp2_widens_on_first_rank = false;
  // A whole weight stays on the device until the next has arrived (the same file's fsdp2_load_full_state_dict).
  bool fsdp2_fills_overlap = false;
  // The embeddings are a unit, and so are the final norm and the head together. The latter and the root stay gathered
  // after the forward pass (the same function).
  bool fsdp2_wraps_ends = false;
  // FSDP 2 keeps whole gradients until a step's last micro-batch reduces them (accelerator.py, Accelerator.no_sync).
  bool fsdp2_defers_reduction = true;

  // PEFT

  // DoRA always computes the base layer's product a second time. Later releases do so only under dropout
  // (tuners/lora/dora.py, DoraLinearLayer.forward).
  bool dora_always_repeats_base = false;
  // A LoRA target such as `up_proj` also adapts the experts' stacked weights (utils/transformers_weight_conversion.py,
  // _convert_peft_config_moe).
  bool adapts_grouped_experts = false;
  // So does `all-linear`, which then takes in the routers too (the same file, _resolve_string_target_modules).
  bool all_linear_adapts_experts = false;
  // Dense layers and shared experts with such a name keep their adapters (the same file, _convert_peft_config_moe).
  bool converted_targets_stay_on_layers = false;
  // The adapted weight comes from one product, without a tensor for the update (tuners/lora/layer.py,
  // _LoraFactorsProxy).
  bool adapts_experts_in_one_product = false;

  // GPTQ weights run on AutoGPTQ, which unpacks them with plain operators for all but the shortest samples
  // (auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py, QuantLinear.forward).
  bool gptq_unpacks_in_steps = false;
  // bitsandbytes holds two fp32 copies of quantized scales until the forward product is made (backends/cuda/ops.py,
  // _dequant_linear_fallback).
  bool bitsandbytes_holds_scales = false;

  // Liger and flash-linear-attention

  // Liger adds each chunk to the head's gradient in place. Later releases make an fp32 copy of the product first
  // (ops/fused_linear_cross_entropy.py, fused_linear_cross_entropy_forward).
  bool liger_sums_in_place = false;
  // The same function does so again if the gradient is fp32 and the logits are 16-bit, from Ampere on.
  bool liger_sums_into_fp32 = true;
  // It does so for a 16-bit gradient too, and holds the logits of only one chunk at a time.
  bool liger_reuses_buffers = true;
  // It makes no gradient for the head where its input needs none, as in evaluation.
  bool liger_spares_gradient = true;
  // On an NPU its loss makes all the logits at once (ops/backends/_ascend/ops/fused_linear_cross_entropy.py).
  bool liger_has_ascend_loss = true;
  // That loss works out its gradients in backward (the same file, fused_linear_cross_entropy_backward).
  bool ascend_liger_defers_gradients = true;
  // This release has kernels for the model's family, and they are modelled (transformers/monkey_patch.py).
  bool liger_knows_model = false;
  // The kernels that this release has for the model's family (transformers/monkey_patch.py).
  LigerParts liger;
  // flash-linear-attention is installed, so the gated delta rule uses its kernels (transformers'
  // modeling_qwen3_next.py, Qwen3NextGatedDeltaNet.__init__).
  bool has_linear_attention_kernels = false;
  // mamba-ssm and causal-conv1d are installed, so Mamba 2 uses their kernels.
  bool has_mamba_kernels = false;

  // DeepSpeed. The files are in deepspeed/runtime/zero/ unless a folder is given.

  // ZeRO-1 and 2 allocate their buckets before the backward pass (stage_1_and_2.py, DeepSpeedZeroOptimizer.backward).
  // Later releases wait for the first gradient (the same class, setup_buckets).
  bool buckets_precede_backward = false;
  // With an offloaded optimizer, ZeRO-1 and 2 keep a 16-bit host buffer for the updated weights (stage_1_and_2.py,
  // DeepSpeedZeroOptimizer.__init__).
  bool offload_stages_weights = true;
  // They copy the updated partition to the device in fp32, and cast it there (the same class, step).
  bool offload_returns_fp32_weights = false;
  // They clone the partition on the device before they move it to the host as master weights (the same class,
  // __init__).
  bool offload_clones_on_device = true;
  // Stage 0 in bfloat16 gets BF16_Optimizer, which partitions the optimizer's state (runtime/engine.py,
  // DeepSpeedEngine._do_optimizer_sanity_check).
  bool stage0_shards_bf16_optimizer = false;
  // ZeRO-3 records the order of the modules separately for training and for evaluation (parameter_offload.py,
  // DeepSpeedZeRoOffload.get_param_coordinator).
  bool evaluation_has_own_trace = false;
  // ZeRO-3 casts the adapters to 16 bits with the rest of a model that was built under `zero.Init` (runtime/engine.py,
  // DeepSpeedEngine._configure_distributed_model).
  bool stage3_casts_adapters = false;
  // It reduces and sums the gradients of fp32 parameters in fp32 (zero/stage3.py, get_param_comm_dtype).
  bool stage3_reduces_in_own_dtype = false;
  // A parameter that is gathered alone arrives in a buffer, and is then copied out of it (partition_parameters.py,
  // Init._allgather_params).
  bool copies_lone_gather = false;
  // Frozen weights that are gathered for a recomputation stay until the module whose backward pass began last has
  // finished it (partitioned_param_coordinator.py, update_recompute_parameters).
  bool holds_recomputed_frozen_weights = true;
  // PEFT's wrappers pass unknown attributes on to the model, so they take its backward hooks for their own. What they
  // borrowed is then not gathered for backward (parameter_offload.py, _register_deepspeed_module, `pre_bwd_fn`).
  bool peft_shares_backward_hooks = false;
  // ZeRO-1 and 2 check each gradient for overflow in an fp32 copy (stage_1_and_2.py,
  // DeepSpeedZeroOptimizer._has_inf_or_nan).
  bool overflow_check_copies = false;
  // ZeRO-3 checks its gradients for overflow element by element, in tensors as long as they are (stage3.py,
  // DeepSpeedZeroOptimizer_Stage3.has_overflow).
  bool stage3_overflow_check_copies = false;
  // With an offloaded optimizer, ZeRO-3 moves each gradient through a pinned buffer as large as the largest shard (the
  // same class, _setup_for_real_optimizer).
  bool stage3_stages_gradients = false;
  // ZeRO-3 makes separate master weights even for shards that are fp32 already (stage3.py,
  // DeepSpeedZeroOptimizer_Stage3._create_fp32_partitions).
  bool stage3_copies_fp32_shards = false;
  // Without `reduce_scatter`, it multiplies the reduced bucket by 1 in a copy (the same class,
  // __avg_scatter_contiguous_grads).
  bool stage3_rescales_bucket = false;
  // ZeRO-3 swaps in its own linear function even for a model that was not built under `zero.Init`
  // (partition_parameters.py, Init.__init__).
  bool stage3_always_swaps_linear = true;
  // With its trace, it forgets which parameters it had decided to keep (partitioned_param_coordinator.py,
  // PartitionedParameterCoordinator._clear_trace_structures).
  bool stage3_forgets_decisions = true;
  // Its forward pass turns off an autocast that the caller has turned on (runtime/engine.py, DeepSpeedEngine.forward).
  bool deepspeed_turns_autocast_off = true;
  // It reduces a leaf module's gradients when a count of its inputs runs out. A later pass without gradients resets the
  // count, and they then stay whole until the step ends (stage3.py, create_reduce_and_remove_grad_hooks).
  bool stage3_counts_leaf_inputs = false;
  // With an offloaded optimizer, ZeRO-1 and 2 accumulate only the rank's own share of each gradient on the host
  // (stage_1_and_2.py, DeepSpeedZeroOptimizer._get_cpu_offload_accumulator_slice).
  bool offload_sums_own_share = true;
  // They make no sum there for a gradient that first arrives at the step's end, as all do under ZeRO-1
  // (copy_grads_in_partition).
  bool offload_skips_lone_sum = true;
  // They also clone a gradient that is larger than the bucket (the same class,
  // reduce_independent_p_g_buckets_and_remove_grads).
  bool offload_clones_oversize = true;
  // Under ZeRO-3, `pin_memory` also pins the offloaded master weights (stage3.py,
  // DeepSpeedZeroOptimizer_Stage3._create_fp32_partitions).
  bool stage3_pins_masters = true;
  // `pin_memory` is on unless the config turns it off (offload_config.py, DeepSpeedZeroOffloadOptimizerConfig and
  // DeepSpeedZeroOffloadParamConfig).
  bool offload_pins_by_default = true;
  // FusedAdam stores a tensor's size in 32 bits, which a large partition overflows (csrc/adam/multi_tensor_apply.cuh,
  // TensorListMetadata).
  bool fused_adam_indexes_in_32_bits = false;
  // ZeRO-3 does not reset a module's count of pending gradients when the module runs again, so under checkpointing its
  // weights can stay gathered (parameter_offload.py, _post_backward_module_hook).
  bool stage3_miscounts_gradients = false;
  // By default, ZeRO-3 gathers each of this model's expert blocks as a whole (leaf_module_config.py,
  // DEFAULT_LEAF_MODULE_CLASSES).
  bool lists_experts_as_leaves = false;

  // torch_npu

  // Pinned memory comes from PyTorch's host allocator, which rounds each block up to a power of two
  // (csrc/core/npu/CachingHostAllocator.cpp, NPUCachingHostAllocatorImpl).
  bool ascend_rounds_pinned_memory = true;
};

Behaviour behaviour_of(const Stack& stack, const ModelSpec& model);

}  // namespace memplan
