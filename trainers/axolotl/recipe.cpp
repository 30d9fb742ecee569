#include "trainers/axolotl/recipe.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "trainers/axolotl/adapter.hpp"
#include "trainers/axolotl/config.hpp"
#include "trainers/axolotl/job.hpp"
#include "trainers/common/families.hpp"
#include "trainers/common/trl_losses.hpp"

namespace memplan::axolotl {
namespace {

// loaders/model.py, ModelLoader._prepare_model_for_quantization. Its test for ZeRO-3 never holds, because
// transformers has by then lost its weak reference to DeepSpeed's config.
bool prepares_quantized(const Sources& sources, const Job& job) {
  const Fields train(sources.train);
  const bool is_skipped = job.fsdp() && (job.fsdp()->fills_from_rank0 || train.flag("load_in_4bit"));
  return job.tuning == Tuning::lora && (train.flag("load_in_4bit") || train.flag("load_in_8bit")) && !is_skipped;
}

// loaders/model.py, ModelLoader._configure_embedding_dtypes. Routers, and all else that PEFT's preparation widens, are
// never cast back.
std::vector<Cast> casts_of(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  const bool adapts = job.tuning == Tuning::lora;
  const bool is_sharded_qlora = job.fsdp() && train.text("adapter") == "qlora";
  const bool casts_back = uses_cut_cross_entropy(sources) ||
                          (!is_sharded_qlora && (adapts || job.fsdp() || job.attention == Attention::flash));
  const bool is_thrifty = since(sources, {0, 20}) && (!job.fsdp() || job.fsdp()->version == 2);  // FSDP 1 ended there.
  const bool spares_embeddings = train.flag("embeddings_skip_upcast", is_thrifty && casts_back);
  const bool widens_embeddings =
      !(is_thrifty && casts_back) && !(train.flag("load_in_4bit") && train.flag("embeddings_skip_upcast"));
  std::vector<Cast> casts;
  const auto cast = [&](std::initializer_list<Cast::Of> parts, DType dtype) {
    for (const Cast::Of part : parts) casts.push_back({part, dtype});
  };
  using enum Cast::Of;
  if (!job.fsdp() || (is_thrifty && widens_embeddings)) {
    if (widens_embeddings) cast({embeddings, head}, DType::fp32);
    cast({norms, routers}, DType::fp32);
  }
  if (prepares_quantized(sources, job)) cast({spares_embeddings ? all_but_embeddings_and_head : all}, DType::fp32);
  if (casts_back) cast({embeddings, norms, head}, scenario.model.dtype);
  return casts;
}

// core/builders/causal.py, HFCausalTrainerBuilder.build. TRL's collators pad to the longest sample.
Count padding_multiple(const Sources& sources, const Job& job) {
  const Fields train(sources.train);
  constexpr const char* kKey = "pad_to_sequence_len";
  if (train.is_active("rl") || job.is_padding_free) return 1;
  const Count multiple = train.count("pad_to_multiple_of", 64, {1, 1 << 14});
  if (!train.flag(kKey, job.is<RewardModelling>())) return train.has(kKey) && since(sources, {0, 10}) ? 1 : multiple;
  // Without the samples' lengths, a length stands for the sequence_len that would be set, and so pads no further.
  return !job.packs && (sources.tokens || sources.data) ? round_up(job.cutoff, multiple) : multiple;
}

// loaders/patch_manager.py, _apply_sdpa_varlen_patch. PyTorch's flash kernel then takes packed rows without a mask.
bool attends_by_sample(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const ModelSpec& model = scenario.model;
  const AttentionSpec* attention = model.attention();
  const bool slides = std::ranges::any_of(model.layers, [](const LayerSpec& layer) { return layer.window() > 0; });
  return since(sources, {0, 18}) && scenario.job.packs && named_attention(train) == "sdpa" &&
         train.flag("sdpa_varlen", true) && is_16_bit(model.dtype) && scenario.cluster.device.has_flash_attention &&
         attention != nullptr && !attention->latent && attention->dropout == 0 && !slides;
}

// integrations/liger/plugin.py, LigerPlugin.pre_model_load. The Hub's kernel for RMSNorm is Liger's too.
LigerParts liger_parts(const Sources& sources, const LoraKernels& kernels) {
  const Fields train(sources.train);
  // Where Liger's loss is not modelled for a family, Axolotl can still ask for its other kernels alone.
  const LigerParts& of_family = sources.model->family->ecosystem.liger;
  LigerParts parts = of_family.loss ? sources.stack.behaviour.liger : of_family;
  const auto keep_if = [&](bool& part, const char* key) { part = part && train.flag(key); };
  const bool rotates_by_default = sources.model->vision && has_plugin(train, kLigerPlugin) && since(sources, {0, 17});
  parts.rotary &= train.flag("liger_rope", rotates_by_default);
  parts.tower_rotary &= parts.rotary;
  // monkeypatch/lora_kernels.py, patch_self_attn_lora, has by then bound the attention to transformers' own rotation.
  parts.rotary &= !kernels.qkv && !kernels.output;
  parts.norms &= train.flag("liger_rms_norm") || train.flag("use_kernels");
  keep_if(parts.layer_norms, "liger_layer_norm");
  keep_if(parts.mlp, "liger_glu_activation");
  parts.cross_entropy = parts.loss && train.flag("liger_cross_entropy");
  keep_if(parts.loss, "liger_fused_linear_cross_entropy");
  return parts;
}

void apply_loading(const Sources& sources, const Job& job, ModelSpec& model) {
  const Fields train(sources.train);
  model.dtype = loaded_dtype(sources);
  model.quantization = read_quantization(sources, model.dtype);
  if (train.flag("quantize_moe_experts")) {  // monkeypatch/moe_quant.py, patch_moe_quantization_on_load
    if (!model.quantization.is_bitsandbytes() || model.quantization.is_in_checkpoint ||
        train.flag("lora_target_linear")) {
      train.fail("quantize_moe_experts",
                 "Axolotl needs load_in_4bit or load_in_8bit with it, and no lora_target_linear");
    }
    if (job.fsdp() || job.zero_stage() == 3) train.fail("quantize_moe_experts", "not modelled under FSDP or ZeRO-3");
    model.quantization.takes_stacked_experts = true;
  }
  if (train.flag("liger_rms_norm_gated") && model.delta_rule() != nullptr) {
    train.fail("liger_rms_norm_gated", "this kernel is not modelled");
  }
  model.liger = liger_parts(sources, job.lora.kernels);
  if (train.flag("chunked_cross_entropy") && model.head.loss == LossKind::standard) model.head.loss = LossKind::chunked;
  // loaders/model.py, ModelLoader._resize_token_embeddings. The tokenizer is taken to fill the embedding's rows.
  model.vocabulary += std::ssize(train.list("tokens"));
  if (train.flag("resize_token_embeddings_to_32x")) model.vocabulary = round_up(model.vocabulary, 32);
}

// loaders/model.py, _configure_zero3_memory_efficient_loading, builds the model while the config still says `auto`,
// which DeepSpeed reads as off.
void apply_zero3_loading(const Sources& sources, Scenario& scenario) {
  auto* zero = std::get_if<DeepSpeed>(&scenario.job.parallelism);
  if (zero == nullptr || zero->stage < 3 || !scenario.job.half_precision || scenario.model.quantization.packs()) return;
  const char* name = scenario.job.half_precision == DType::bf16 ? "bf16" : "fp16";
  zero->builds_in_fp32 = Fields(sources.deepspeed.value()).section(name).is_auto("enabled") &&
                         sources.stack.is_at_least("deepspeed", {0, 17});
  if (zero->parameter_offload && scenario.job.tuning == Tuning::full && scenario.job.choices.empty()) {
    zero->passes_through_fp32 = std::exchange(zero->builds_in_fp32, false);  // Offloading narrows all that trains.
  }
  if (!zero->builds_in_fp32) return;
  scenario.warnings.push_back(
      {"weights_in_float32", fmt::format("under Axolotl, ZeRO-3 keeps the weights and computes in float32 unless its "
                                         "config has {}.enabled: true, as zero3_bf16.json does",
                                         name)});
}

// Offloaded shards are moved into one buffer of the first parameter's dtype (deepspeed/runtime/zero/stage3.py,
// _create_param_groups_fp16_flat_cpu_memory). That is the embedding, which DeepSpeed 0.19 leaves as it is.
void apply_zero3_offload(const Sources& sources, Scenario& scenario) {
  Job& job = scenario.job;
  auto* zero = std::get_if<DeepSpeed>(&job.parallelism);
  if (zero == nullptr || zero->stage < 3 || !zero->parameter_offload || job.tuning != Tuning::full) return;
  const Behaviour& behaviour = sources.stack.behaviour;
  if (!job.half_precision || behaviour.stage3_casts_adapters || behaviour.stage3_reduces_in_own_dtype) return;
  for (const Cast& cast : job.recipe.casts_before_adapters) {
    if (cast.part == Cast::Of::embeddings) zero->offloads_in_fp32 = cast.dtype == DType::fp32;
  }
  if (!zero->offloads_in_fp32 || zero->builds_in_fp32) return;
  scenario.warnings.push_back(
      {"weights_in_float32",
       "Axolotl leaves the embedding in float32, so with offload_param ZeRO-3 keeps all weights "
       "and computes in float32; with FlashAttention it does not"});
}

// train.py, setup_reference_model, loads a reference that core/builders/rl.py hands only to DPO's trainer. TRL's
// KTOTrainer.__init__ then makes a frozen copy of the policy or, from 1.2 on, loads the checkpoint again in fp32.
void leave_reference_to_trl(Version trl, Scenario& scenario) {
  Recipe& recipe = scenario.job.recipe;
  recipe.loads_spare_reference = !recipe.loads_on_host;
  recipe.freezes_reference = trl < Version{1, 2};
  if (!recipe.freezes_reference) scenario.reference->dtype = DType::fp32;
}

// core/trainers/dpo/ and trl.py leave the losses to TRL's trainers. loaders/utils.py, check_model_config, turns the KV
// cache off.
void follow_trl(const Sources& sources, Scenario& scenario) {
  Job& job = scenario.job;
  Recipe& recipe = job.recipe;
  const Version trl = pinned_trl(sources);
  recipe.adapters_drop_out = false;
  scenario.model.liger.loss = scenario.model.liger.cross_entropy = false;
  if (job.is<RewardModelling>()) {
    require_classifier(scenario.model);
    give_score_head(scenario.model);
    if (job.tuning == Tuning::lora) job.lora.whole_modules.emplace_back("score");
    recipe.loss = SequenceScores();
    // TRL's trainer/reward_trainer.py, RewardTrainer.__init__.
    if (trl >= Version{0, 26} && scenario.model.quantization.is_bitsandbytes()) {
      recipe.casts_after_adapters.push_back({Cast::Of::trainable, DType::bf16});
    }
    // Just before, it called peft_module_casting_to_bf16 even for adapters that were there already.
    const bool is_four_bit = scenario.model.quantization.method == Quantization::Method::bnb4;
    if (trl >= Version{0, 24} && trl < Version{0, 26} && is_four_bit && job.half_precision == DType::bf16) {
      recipe.casts_after_adapters = {{Cast::Of::norms, DType::fp32}, {Cast::Of::embeddings, DType::bf16}};
    }
    return;
  }
  PreferenceLoss loss = job.is<Dpo>() ? trl_dpo_loss(trl) : trl_kto_loss(trl);
  loss.policy_caches = loss.reference_caches = false;
  recipe.loss = loss;
  recipe.freezes_reference = false;
  recipe.reference_bypasses_ddp = true;
  if (job.reference == Reference::copy) scenario.reference = scenario.model;
  if (job.is<Kto>() && scenario.reference) leave_reference_to_trl(trl, scenario);
  if (job.tuning == Tuning::full) return;
  // TRL adds these adapters, after Axolotl's own casts. core/builders/rl.py then narrows all weights for FSDP.
  recipe.redraws_adapters = false;
  recipe.embeddings_require_gradients = since(sources, {0, 17});  // Before, load_adapter was not called for rl.
  // TRL's trainer/dpo_trainer.py, DPOTrainer.__init__, and KTO's.
  if (job.zero_stage() == 3 && trl >= Version{1, 9} && job.checkpointing == Checkpointing::non_reentrant) {
    job.checkpointing = Checkpointing::reentrant;
  }
  // TRL's models/utils.py, disable_gradient_checkpointing, turns them on again with transformers' default, since under
  // offloading core/builders/base.py has passed it no arguments.
  recipe.reference_ends_reentry = job.activation_offload && job.reference != Reference::none &&
                                  trl >= (job.is<Dpo>() ? Version{0, 29} : Version{1, 8});
  const std::vector<Cast> own = std::exchange(recipe.casts_before_adapters, {});
  prepare_like_trl(trl, scenario.model.quantization, job);
  recipe.casts_before_adapters.insert(recipe.casts_before_adapters.begin(), own.begin(), own.end());
  if (job.fsdp()) recipe.casts_after_adapters.push_back({Cast::Of::all, scenario.model.dtype});
}

}  // namespace

bool uses_cut_cross_entropy(const Sources& sources) {
  const Fields train(sources.train);
  return has_plugin(train, kCutPlugin) && train.flag("cut_cross_entropy", since(sources, {0, 9}));
}

void apply_recipe(const Sources& sources, Scenario& scenario) {
  const Fields train(sources.train);
  Job& job = scenario.job;
  apply_loading(sources, job, scenario.model);
  // The Trainer is not told of Liger, and so leaves an evaluation its logits.
  scenario.stack.behaviour.evaluation_skips_logits = false;
  // Axolotl pins bitsandbytes (pyproject.toml).
  if (!sources.stack.versions.contains("bitsandbytes")) {
    scenario.stack.behaviour.bitsandbytes_holds_scales = since(sources, {0, 19});
  }
  const bool cuts_loss = uses_cut_cross_entropy(sources) && is_language_modelling(job.objective);
  // core/trainers/base.py, _get_dataloader, drops the mask of packed rows, unless they come from a stream.
  const bool drops_mask = since(sources, {0, 11}) && !job.is<Pretraining>() && !train.flag("streaming");
  const bool is_unmasked = drops_mask && attends_by_sample(sources, scenario);
  if (is_unmasked) scenario.stack.behaviour.sdpa_takes_grouped_heads = false;  // The patch repeats them first.
  job.separates_packed = job.packs && job.attention == Attention::flash;
  job.recipe = {
      // loaders/model.py, _set_device_map_config, names no device for FSDP, but with 4-bit weights.
      .loads_on_host =
          train.flag("reinit_weights") || (job.fsdp() && !scenario.model.quantization.packs() &&
                                           train.flag("experimental_skip_move_to_device", since(sources, {0, 13}))),
      .widens_adapters = train.flag("peft_autocast_adapter_dtype", true),
      // loaders/adapter.py, reinit_lora_from_seed.
      .redraws_adapters = since(sources, {0, 20}),
      .casts_before_adapters = casts_of(sources, scenario),
      // loaders/adapter.py, load_adapter, and train.py, setup_model_and_tokenizer, call `enable_input_require_grads`.
      .embeddings_require_gradients =
          job.tuning == Tuning::lora || train.text(kUnfrozen).find("lm_head") != std::string::npos,
      .offers_liger =
          !uses_cut_cross_entropy(sources) && is_language_modelling(job.objective) && since(sources, {0, 5}),
      // loaders/model.py, _set_z3_leaf_modules.
      .marks_experts_as_leaves = !has_habit("no_leaves", scenario.model),
      .padding_multiple = padding_multiple(sources, job),
      .flattens_packed_rows = drops_mask,
      .masks_packed_rows = job.attention != Attention::flash && !is_unmasked,
      .loss = cuts_loss ? Loss(CutCrossEntropy{train.flag("cut_cross_entropy_accum_c_fp32")}) : ModelLoss(),
  };
  apply_zero3_loading(sources, scenario);
  apply_zero3_offload(sources, scenario);
  // PEFT's preparation turns reentrant checkpoints on, and under offloading the Trainer does not set them again.
  if (job.activation_offload && prepares_quantized(sources, job)) job.checkpointing = Checkpointing::reentrant;
  if (!is_language_modelling(job.objective)) follow_trl(sources, scenario);
}

}  // namespace memplan::axolotl
