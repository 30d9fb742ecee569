#include "model_specs/versions/behaviour.hpp"

#include <algorithm>

#include "model_specs/families/model.hpp"
#include "model_specs/versions/stack.hpp"

namespace memplan {
namespace {

LigerParts liger_parts(const Stack& stack, const Family& family) {
  const auto has = [&](const std::optional<Version>& first) {
    return first && stack.is_at_least("liger-kernel", *first);
  };
  LigerParts parts = family.ecosystem.liger;
  parts.mlp |= has(family.versions.liger_adds_mlp_in);
  parts.norms |= has(family.versions.liger_adds_norms_in);
  parts.tower_rotary = has(family.versions.liger_adds_rotary_in);
  parts.rotary |= parts.tower_rotary;
  parts.patches_built_qk_norms |= has(Version{0, 8, 5});
  return parts;
}

}  // namespace

// The version table. The boundaries are read from the sources of transformers 4.36, DeepSpeed 0.14.1 and later
// releases; older ones are taken to behave like those.
Behaviour behaviour_of(const Stack& stack, const ModelSpec& model) {
  // deepspeed/runtime/zero/leaf_module_config.py, DEFAULT_LEAF_MODULE_CLASSES.
  constexpr std::array<std::string_view, 3> kDeepSpeedLeaves = {"MixtralSparseMoeBlock", "Qwen2MoeSparseMoeBlock",
                                                                "Qwen3MoeSparseMoeBlock"};
  const auto since = [&](const char* library, Version first) { return stack.is_at_least(library, first); };
  const auto transformers = [&](int minor) { return since("transformers", {4, minor}); };
  // From one minor release of transformers 5 on, and before another.
  const auto fifth = [&](int first, std::optional<int> until = std::nullopt) {
    return since("transformers", {5, first}) && !(until && since("transformers", {5, *until}));
  };
  const VersionLimits& family = model.family->versions;
  const bool liger_knows_model =
      model.family->ecosystem.liger.loss && since("liger-kernel", family.liger_knows_it_since);
  return {
      .fuses_adamw_by_default = transformers(54) && since("torch", {2, 8}),
      .loader_warms_up_allocator = transformers(50),
      .warm_up_counts_shards = !fifth(20),
      .model_upcasts_logits = !since("transformers", family.keeps_16_bit_logits_since),
      .loss_shifts_logits = !transformers(49),
      .masks_are_additive = !transformers(53),
      .declared_window_is_always_on = !transformers(43) || (transformers(49) && !transformers(53)),
      .attends_inline = !since("transformers", family.calls_attention_functions_since),
      .flash_repeats_heads = !since("transformers", family.flash_takes_grouped_heads_since),
      .sdpa_takes_grouped_heads = transformers(54) && since("torch", {2, 5}),
      .sdpa_takes_strided_heads = transformers(56),
      .ascend_repeats_heads = transformers(57) && !since("transformers", {5}),
      .ascend_gets_boolean_masks = transformers(57),
      .rotary_tables = since("transformers", family.shares_rotary_tables_since) ? RotaryTablesAre::shared
                       : since("transformers", family.computes_rotary_tables_since)
                           ? RotaryTablesAre::made_by_each_layer
                           : RotaryTablesAre::cached_by_each_layer,
      .has_sdpa = transformers(36) && since("torch", {2, 1, 1}),
      .ascend_has_sdpa = transformers(36) && since("torch", {2, 1, transformers(51) ? 0 : 1}),
      .family_refuses_sdpa = since("transformers", family.refuses_sdpa_since),
      .joins_rotary_axes_once = fifth(17),
      .rotates_pairs_in_place = fifth(11),
      .expands_latents_late = fifth(15),
      .experts = !since("transformers", {5}) ? ExpertsAre::looped_over_modules
                 : since("torch", {2, 9})    ? ExpertsAre::grouped
                                             : ExpertsAre::looped_over_slices,
      .experts_copy_weights = !since("transformers", family.views_stacked_experts_since),
      .experts_copy_tokens_twice = !since("transformers", {5, 5}),
      .experts_reuse_variables = since("transformers", {5, 3}),
      .experts_mask_outputs = fifth(6, 17),
      .experts_mask_inputs = fifth(8, 18),
      .experts_mask_projections = fifth(17, 18),
      .experts_add_bias_in_place = fifth(8),
      .experts_weigh_in_chunks = fifth(26),
      .routers_are_never_linear = fifth(13),
      .routers_stay_in_fp32 = fifth(24),
      .balances_layer_by_layer = fifth(16),
      .routers_keep_logits = since("transformers", {5, 6}),
      .tower_mask = transformers(54)   ? TowerMask::none
                    : transformers(51) ? TowerMask::dense
                                       : TowerMask::dense_without_batch,
      .tower_input_requires_grad = since("transformers", {5}),
      .counts_image_tokens_by_indexing = transformers(55) && !fifth(12),
      .tower_sums_positions_in_fp32 = fifth(9),
      .holds_tower_outputs = fifth(18),
      .returns_tower_outputs = fifth(24),
      .cache_copies_states = transformers(56),
      .cache_widens_values = transformers(56) && !fifth(24),
      .gemma_embedding_scales = since("transformers", {5, 4}),
      .hybrids_have_own_cache = !since("transformers", {5, 5}),
      .delta_net_calls_functions = fifth(15),
      .delta_rule_solves_triangles = fifth(17),
      .delta_rule_takes_grouped_heads = fifth(23),
      .delta_net_splits_sequence = fifth(25),
      .sdpa_repeats_wide_heads = fifth(13),
      .mamba_products = fifth(18)   ? MambaProducts::einsum
                        : fifth(15) ? MambaProducts::broadcast
                                    : MambaProducts::held,
      .index_mask = fifth(26)   ? IndexMask::chosen_alone
                    : fifth(11) ? IndexMask::combined
                                : IndexMask::added,
      .scaled_router_widens = fifth(13),
      .tower_spells_out_positions = !fifth(11),
      .reads_padding_row = !fifth(26),
      .tower_caches_frequencies = !fifth(17),
      .family_shares_loss = since("transformers", family.shares_loss_since),
      .family_checkpoints = since("transformers", family.checkpoints_since),
      .family_weighs_norms_in_fp32 = since("transformers", family.weighs_norms_in_fp32_since),
      .family_has_plain_rotary_tables = since("transformers", family.has_plain_rotary_tables.first) &&
                                        !since("transformers", family.has_plain_rotary_tables.second),
      .evaluation_skips_logits = fifth(15),
      .prefill_keeps_last_logits = since("transformers", family.keeps_last_logits_since),
      .embeddings_keep_fp32_state = transformers(52),
      .saving_gathers_frozen_weights = !since("transformers", {5}),
      .resumes_with_saved_batch = !since("transformers", {5, 2}),
      .flash_attention_crashes = since("transformers", {5, 6}) && !since("transformers", {5, 6, 1}),

      .flash_misreads_3d_positions = since("transformers", {5, 2}) && !since("transformers", {5, 4}),
      .trainer_announces_fsdp = !since("transformers", {5}),
      .trainer_reads_fsdp_version = since("transformers", {5}),
      .trainer_passes_strategy_as_resharding = since("transformers", {5, 4}),
      .trainer_defaults_to_fsdp2 = fifth(10),
      .int8_weights_arrive_twice = since("transformers", {5}),
      .loads_ahead_of_quantizing = since("transformers", {5}) && !since("transformers", {5, 4}),
      .fsdp_unloads_quantized = !since("transformers", {5}),
      .layers_checkpoint_themselves = since("transformers", family.layers_checkpoint_themselves_since),
      .checkpoints_inside_hooks = fifth(23),
      .checkpoints_reenter_by_default = !since("transformers", {5}),
      .keeps_checkpoint_dtype_by_default = since("transformers", {5}),
      .seeds_each_epoch = transformers(38),
      .reads_data_seed = transformers(46) && since("accelerate", {1, 1}),
      .epochs_end_steps = transformers(46),
      .counts_short_steps = transformers(52),
      .efficient_kernel_takes_mask = since("torch", {2, 1}),
      .has_larger_context = !since("torch", {2, 1}),
      .foreach_divides_into_copy = !since("torch", {2, 1}),
      .adamw_indexes_in_32_bits = !since("torch", {2, 9}),

      .has_fsdp2 = since("torch", {2, 6}) && since("accelerate", {1, 6}),
      .fsdp2_reshards_root = since("torch", {2, 8}),
      .fsdp2_autocasts = !since("accelerate", {1, 8}),
      .fsdp2_widens = since("accelerate", {1, 14})   ? Fsdp2Widens::what_trains
                      : since("accelerate", {1, 13}) ? Fsdp2Widens::nothing
                                                     : Fsdp2Widens::all_weights,
      .fsdp2_widens_on_first_rank = since("accelerate", {1, 16}),
      .fsdp2_fills_overlap = since("accelerate", {1, 16}),
      .fsdp2_wraps_ends = since("accelerate", {1, 14}),
      .fsdp2_defers_reduction = since("accelerate", {1, 11}),
      .dora_always_repeats_base = !since("peft", {0, 14}),
      .adapts_grouped_experts = since("peft", {0, 19}) && fifth(0) &&
                                model.family->ecosystem.peft_finds_experts_since != kNever &&
                                (!fifth(5) || since("peft", model.family->ecosystem.peft_finds_experts_since)),
      .all_linear_adapts_experts = since("peft", {0, 20}),
      .converted_targets_stay_on_layers = since("peft", {0, 22}),
      .adapts_experts_in_one_product = since("peft", {0, 21}),

      .gptq_unpacks_in_steps = !since("transformers", {4, 49}),
      .bitsandbytes_holds_scales = stack.versions.contains("bitsandbytes") && since("bitsandbytes", {0, 50}),
      .liger_sums_in_place = !since("liger-kernel", {0, 6, 2}),
      .liger_sums_into_fp32 = since("liger-kernel", {0, 8, 1}) && since("torch", {2, 8}),
      .liger_reuses_buffers = since("liger-kernel", {0, 8, 3}),
      .liger_spares_gradient = since("liger-kernel", {0, 6, 4}),
      .liger_has_ascend_loss = since("liger-kernel", {0, 8}),
      .ascend_liger_defers_gradients = since("liger-kernel", {0, 8, 1}),
      .liger_knows_model = liger_knows_model,
      .liger = liger_knows_model ? liger_parts(stack, *model.family) : LigerParts(),
      .has_linear_attention_kernels = stack.versions.contains("flash-linear-attention"),

      .has_mamba_kernels = stack.versions.contains("mamba-ssm"),
      .buckets_precede_backward = !since("deepspeed", {0, 18, 3}),
      .offload_stages_weights = since("deepspeed", {0, 17}),
      .offload_returns_fp32_weights = !since("deepspeed", {0, 17}),
      .offload_clones_on_device = since("deepspeed", {0, 18, 3}),
      .stage0_shards_bf16_optimizer = !since("deepspeed", {0, 17, 6}),
      .evaluation_has_own_trace = !since("deepspeed", {0, 15, 4}),
      .stage3_casts_adapters = !since("deepspeed", {0, 19, 2}),
      .stage3_reduces_in_own_dtype = since("deepspeed", {0, 20}),
      .copies_lone_gather = !since("deepspeed", {0, 18, 5}),
      .holds_recomputed_frozen_weights = since("deepspeed", {0, 19, 3}),
      .peft_shares_backward_hooks = !since("deepspeed", {0, 19, 3}),
      .overflow_check_copies = !since("deepspeed", {0, 19, 6}),
      .stage3_overflow_check_copies = !since("deepspeed", {0, 20, 4}),
      .stage3_stages_gradients = since("deepspeed", {0, 15, 4}) && !since("deepspeed", {0, 16, 3}),
      .stage3_copies_fp32_shards = !since("deepspeed", {0, 20}),
      .stage3_rescales_bucket = !since("deepspeed", {0, 20}),
      .stage3_always_swaps_linear = since("deepspeed", {0, 19, 4}),
      .stage3_forgets_decisions = since("deepspeed", {0, 20}),
      .deepspeed_turns_autocast_off = since("deepspeed", {0, 17, 2}),
      .stage3_counts_leaf_inputs = !since("deepspeed", {0, 18}),
      .offload_sums_own_share = since("deepspeed", {0, 20}),
      .offload_skips_lone_sum = since("deepspeed", {0, 19}),
      .offload_clones_oversize = since("deepspeed", {0, 19, 8}),
      .stage3_pins_masters = since("deepspeed", {0, 20}),
      .offload_pins_by_default = since("deepspeed", {0, 19, 5}),

      .fused_adam_indexes_in_32_bits = !since("deepspeed", {0, 18, 1}),
      .stage3_miscounts_gradients = since("deepspeed", {0, 16}) && !since("deepspeed", {0, 16, 8}),
      .lists_experts_as_leaves =
          since("deepspeed", {0, 18}) && std::ranges::count(kDeepSpeedLeaves, model.names.experts_class) > 0,
      .ascend_rounds_pinned_memory = since("torch_npu", {2, 6}),
  };
}

}  // namespace memplan
