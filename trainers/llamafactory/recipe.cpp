#include "trainers/llamafactory/recipe.hpp"

#include <numeric>

#include "trainers/llamafactory/job.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

// model/model_utils/quantization.py, configure_quantization.
Quantization read_bitsandbytes(const Fields& train, const char* bits_key, const Stack& stack) {
  if (!train.is_active(bits_key)) return {};
  if (train.has("quantization_method")) {
    const std::string name = train.choice("quantization_method", {"bnb", "bitsandbytes"});
    // The newer name says more of the user's release than a guess from the other libraries does.
    const bool shows_release = name == "bnb" && stack.is_guessed("llamafactory");
    if (name != Release(stack).name_of_bitsandbytes() && !shows_release) return {};
  }
  train.choice("quantization_type", {"nf4", "fp4"});
  if (train.choice(bits_key, {"4", "8"}) == "8") return {.method = Quantization::Method::bnb8, .bits = 8};
  return {.method = Quantization::Method::bnb4, .bits = 4, .quantizes_scales = train.flag("double_quantization", true)};
}

// hparams/parser.py, get_train_args, and model/patcher.py, patch_config.
DType compute_dtype(const Fields& train, const Job& job, const ModelSpec& model, const Device& device) {
  if (is_pure_bf16(train, job)) return DType::bf16;
  const std::string asked = train.choice("infer_dtype", {"auto", "float16", "bfloat16", "float32"});
  if (job.is<Chat>() && asked != "auto") {
    return asked == "float32" ? DType::fp32 : asked == "float16" ? DType::fp16 : DType::bf16;
  }
  return job.half_precision.value_or(model.dtype == DType::bf16 && device.has_bf16 ? DType::bf16 : DType::fp16);
}

// The `pad_to_multiple_of` in each stage's workflow.py (train/pt/ has none), and in train/mca/workflow.py.
Count padding_multiple(const Job& job) {
  if (!job.megatron()) return job.is<Pretraining>() || job.is<Chat>() ? 1 : 8;
  const ParallelLayout& layout = job.megatron()->layout;
  return std::lcm<Count>(job.is<Pretraining>() ? 8 : 64, layout.tensor * layout.context);
}

Loss loss_of(const Objective& objective, const Release& release) {
  const Overloaded cases{
      [](Supervised) -> Loss { return ModelLoss(); }, [](Pretraining) -> Loss { return ModelLoss(); },
      // train/trainer_utils.py, get_batch_logps.
      [&](Dpo) -> Loss { return SequenceLogProbabilities{.passes_labels = !release.dpo_keeps_labels_back()}; },
      // train/kto/trainer.py, CustomKTOTrainer.concatenated_forward.
      [](Kto) -> Loss { return SequenceLogProbabilities{.scores_mismatches = true}; },
      // train/rm/trainer.py, PairwiseTrainer.compute_loss.
      [](RewardModelling) -> Loss { return SequenceValues(); }, [](Chat) -> Loss { return ModelLoss(); }};
  return std::visit(cases, objective);
}

}  // namespace

Recipe recipe_for(const Fields& train, const Job& job, const ModelSpec& model, const Stack& stack) {
  const Release release(stack);
  // model/model_utils/kv_cache.py, configure_kv_cache, does not reach the config of a model inside another.
  const bool misses_cache = model.family->root_key != nullptr && is_language_modelling(job.objective);
  return {
      // model/loader.py, load_model, keeps only an Omni model's thinker.
      .drops_idle_weights = true,
      // model/adapter.py, init_adapter. ZeRO-3 loads the weights in its own way, and they are not cast.
      .widens_trainable = !job.is<Chat>() && !is_pure_bf16(train, job),
      .fsdp_shards_reference = release.shards_reference_under_fsdp(),
      // model/model_utils/checkpointing.py, get_custom_gradient_checkpointing_func.
      .checkpoints_frozen_layers = !release.checkpoints_only_what_trains(),
      .checkpoints_require_input_gradients = true,
      .checkpoints_require_mask_gradients = !release.checkpoints_only_what_trains(),
      .backward_reaches_embeddings = !release.leaves_embeddings_alone(),
      .offers_liger = release.has_liger() && has_own_liger_switch(model),
      .keeps_kv_cache = !release.turns_cache_off() || misses_cache,
      .evaluation_keeps_kv_cache = misses_cache,
      .fuses_delta_convolution = release.patches_delta_rule() && !job.is<Chat>(),
      .flattens_3d_positions = release.patches_delta_rule(),
      .marks_experts_as_leaves =
          stack.is_at_least("deepspeed", {0, 13}) && release.marks_as_leaf(model.names.experts_class),
      // train/dpo/trainer.py and train/kto/trainer.py call `disable_dropout_in_model`.
      .adapters_drop_out = !job.is<Dpo>() && !job.is<Kto>(),
      .padding_multiple = padding_multiple(job),
      // data/collator.py, SFTDataCollatorWith4DAttentionMask.__call__.
      .input_dtype = job.is<Supervised>() ? model.quantization.compute_dtype : DType::fp32,
      .flattens_packed_rows =
          job.separates_packed && job.attention == Attention::flash && release.flattens_neat_packing(),
      .loss = loss_of(job.objective, release),
  };
}

// Older releases load the compute dtype, and name none under ZeRO-3 or FSDP, so that transformers takes float32.
ModelSpec as_loaded(ModelSpec model, const Fields& train, const char* bits_key, const Scenario& scenario) {
  const Job& job = scenario.job;
  const Release release(scenario.stack);
  if (model.quantization.method == Quantization::Method::none) {
    model.quantization = read_bitsandbytes(train, bits_key, scenario.stack);
    // transformers' quantizers/base.py, get_keys_to_not_convert, takes a model's last weight for its head.
    model.quantization.takes_head = !model.idle_weights.empty();
  }
  const DType dtype = compute_dtype(train, job, model, scenario.cluster.device);
  model.quantization.compute_dtype = dtype;
  if (model.family->casts_itself) {
    model.dtype = dtype;
  } else if (!release.loads_checkpoint_dtype()) {
    const bool fsdp_hides_dtype = job.fsdp() && job.fsdp()->loads_on_host && !release.names_dtype_under_fsdp();
    model.dtype = (job.zero_stage() == 3 || fsdp_hides_dtype) && !model.quantization.packs() ? DType::fp32 : dtype;
  }
  // model/model_utils/liger_kernel.py, apply_liger_kernel: the other stages need the logits.
  if (job.uses_liger) model.liger = scenario.stack.behaviour.liger;
  // With only `use_liger_kernel`, the Trainer patches the built model (transformers/trainer.py, Trainer.__init__).
  model.liger.patches_built_model = !train.flag("enable_liger_kernel") || !has_own_liger_switch(model);
  if (!is_language_modelling(job.objective)) {
    // Liger 0.4 replaces only the class in every family.
    model.liger.cross_entropy = std::exchange(model.liger.loss, false) &&
                                model.family->ecosystem.takes_liger_cross_entropy &&
                                scenario.stack.is_at_least("liger-kernel", {0, 5});
  }
  return model;
}

// v1/plugins/model_plugins/kernels/interface.py, apply_default_kernels.
FusedKernels v1_kernels(const Fields& train, const ModelSpec& model, const Device& device) {
  if (!train.is_active("use_v1_kernels")) return {};
  if (device.platform == Platform::ascend) return model.family->ecosystem.ascend_kernels;
  if (model.experts()) train.fail("use_v1_kernels", "its experts on CUDA are not modelled");
  return {};
}

}  // namespace memplan::llamafactory
