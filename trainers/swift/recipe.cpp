#include "trainers/swift/recipe.hpp"

#include <algorithm>

#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/common/trl_losses.hpp"
#include "trainers/swift/defaults.hpp"
#include "trainers/swift/families.hpp"
#include "trainers/swift/media.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

DType dtype_in(const Fields& train, const char* key, DType fallback) {
  if (!train.has(key)) return fallback;
  return choose<DType>(train, key, {{"bfloat16", DType::bf16}, {"float16", DType::fp16}, {"float32", DType::fp32}});
}

// arguments/base_args/quant_args.py, QuantizeArguments.
Quantization read_bitsandbytes(const Fields& train, DType loaded) {
  if (!train.has("quant_method")) return {};
  train.choice("quant_method", {"bnb"});
  if (!train.has("quant_bits")) train.fail("quant_bits", "missing; ms-swift needs it with quant_method");
  const bool is_int8 = train.choice("quant_bits", {"4", "8"}) == "8";
  return {.method = is_int8 ? Quantization::Method::bnb8 : Quantization::Method::bnb4,
          .bits = is_int8 ? 8 : 4,
          .quantizes_scales = !is_int8 && train.flag("bnb_4bit_use_double_quant", true),
          .compute_dtype = dtype_in(train, "bnb_4bit_compute_dtype", loaded == DType::bf16 ? loaded : DType::fp32),
          .packs_into_bytes = train.text("bnb_4bit_quant_storage", "uint8") == "uint8",
          .spared = {"mlp.shared_expert_gate", "visual", "vision_", "audio_", "embed_vision", "multi_modal_projector"}};
}

// model/npu_patch/model.py, apply_patch.
FusedKernels npu_kernels(const Sources& sources, const ModelSpec& model) {
  const bool is_patched = has_habit("npu_kernels", model, &sources.stack);
  if (!is_patched || !Fields(sources.train).flag("enable_npu_model_patch", true)) return {};
  // The experts' own MLPs are not called, and of the mixtures only Qwen3.5 has its shared one patched.
  const bool has_experts = model.experts() != nullptr;
  return {
      .norms = true, .rotary = true, .swiglu = !has_experts || model.delta_rule() != nullptr, .experts = has_experts};
}

// loss_scale/base.py. Only weights other than 0 and 1 reach the trainer.
bool scales_tokens(const Fields& train, const Release& release) {
  const auto only_masks = [&](const std::string& name) {
    return name == "default" || name == "last_round" || name == "all" ||
           (release.masks_for_binary_scales() && name.find("ignore_") != std::string::npos);
  };
  return !train.flag("is_binary_loss_scale",
                     std::ranges::all_of(split(train.text("loss_scale", "all"), '+'), only_masks));
}

Count rows_at_once(const Environment& environment) {
  return variable_count(environment, "CELOSS_PARALLEL_SIZE", 0, {0, kLongestSample});
}

// trainers/seq2seq_trainer.py, compute_loss, and trainers/utils.py, per_token_loss_func and per_token_loss_func_sp.
Loss language_loss_of(const Sources& sources, const Job& job) {
  const Fields train(sources.train);
  const Release release(sources.stack);
  if (train.has("loss_type")) train.fail("loss_type", "a loss of this kind is not modelled");
  if (job.sequence.ranks() > 1) {
    return TokenLosses{.widens = false,
                       .rows_at_once = rows_at_once(sources.environment),
                       .overwrites_logits = release.overwrites_chunked_logits()};
  }
  const bool scales = scales_tokens(train, release);
  if (scales && !release.has_per_token_loss()) train.fail("loss_scale", "this one is modelled from ms-swift 3.8 on");
  return scales || train.flag("enable_dft_loss") || train.flag("enable_channel_loss") ? Loss(TokenLosses())
                                                                                      : ModelLoss();
}

// rlhf_trainers/dpo_trainer.py, concatenated_forward. Older releases add the chosen answers' own loss by default.
PreferenceLoss dpo_loss_of(const Sources& sources) {
  if (Release(sources.stack).scores_dpo_itself()) return {};
  return {.softmax = PreferenceLoss::Softmax::whole,
          .shift = PreferenceLoss::Shift::view,
          .language_loss = PreferenceLoss::LanguageLoss::trained};
}

// rlhf_trainers/kto_trainer.py, forward.
PreferenceLoss kto_loss_of(const Sources& sources) {
  const Release release(sources.stack);
  PreferenceLoss loss;
  if (!release.scores_kto_itself()) loss = trl_kto_loss(release.since({3, 4}) ? Version{0, 17} : Version{0, 11});
  loss.scores_mismatches = Fields(sources.train).list("loss_type") != std::vector<std::string>{"apo_zero_unpaired"};
  return loss;
}

Loss loss_of(const Sources& sources, const Scenario& scenario) {
  const Job& job = scenario.job;
  if (scenario.model.head.labels > 0) return SequenceScores();
  if (job.is<Dpo>()) return dpo_loss_of(sources);
  return job.is<Kto>() ? kto_loss_of(sources) : language_loss_of(sources, job);
}

// trainers/mixin.py, get_use_logits_to_keep and prepare_logits_to_keep. At worst nearly all tokens have labels. One row
// is picked by a mask, and several lose their first columns, which in pretraining they do not have.
bool selects_states(const Sources& sources, const Scenario& scenario) {
  const Release release(sources.stack);
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  const bool takes_pictures =
      release.selects_logits_beside_pictures() && sources.stack.is_at_least("transformers", {5});
  const bool by_default = release.selects_logits() && (!model.vision || takes_pictures) && !model.uses_remote_code &&
                          job.sequence.ranks() == 1 && sources.stack.is_at_least("transformers", {4, 49});
  const bool keeps_all = job.is<Pretraining>() && job.batch > 1 && !job.is_padding_free;
  return Fields(sources.train).flag("use_logits_to_keep", by_default) && !keeps_all && model.head.labels == 0;
}

// trainers/mixin.py, _prepare_gradient_checkpointing, and template/templates/qwen.py, _post_encode.
TowerHabits tower_habits(const Sources& sources, const Scenario& scenario) {
  const Release release(sources.stack);
  const Job& job = scenario.job;
  const Fields train(sources.train);
  const bool by_default = release.checkpoints_tower_that_trains() ? !train.flag("freeze_vit", true)
                                                                  : train.flag("gradient_checkpointing", true);
  const bool checkpoints = train.flag("vit_gradient_checkpointing", by_default);
  const bool has_hook = checkpoints || (job.checkpoints && sources.stack.behaviour.tower_input_requires_grad);
  const bool is_detached =
      release.detaches_frozen_tower() && job.frozen.tower && job.frozen.projector && job.choices.empty();
  return {.checkpoints = checkpoints,
          .input_requires_grad = has_hook && !is_detached,
          .runs_ahead = is_embedded_ahead(scenario.model)};
}

// tuners/peft.py, _convert_dtype. pipelines/train/tuner.py, prepare_model, then widens what trains in fp16.
std::vector<Cast> casts_of_adapters(const Sources& sources, const Scenario& scenario) {
  if (scenario.job.tuning != Tuning::lora) return {};
  std::vector<Cast> casts;
  if (scenario.model.dtype == DType::fp16) casts.push_back({Cast::Of::trainable, DType::fp32});
  const bool is_bf16 = dtype_in(Fields(sources.train), "lora_dtype", DType::fp32) == DType::bf16;
  if (is_bf16 && Release(sources.stack).keeps_adapter_dtype() && !scenario.job.lora.trains_tower_whole) {
    casts.push_back({Cast::Of::adapters, DType::bf16});
  }
  return casts;
}

}  // namespace

ModelSpec as_loaded(ModelSpec model, const Sources& sources) {
  const Fields train(sources.train);
  model.dtype = loaded_dtype(sources);
  // model/register.py, ModelLoader._add_new_special_tokens. The tokenizer is taken to fill the embedding's rows.
  if (const std::vector<std::string> tokens = train.list("new_special_tokens"); !tokens.empty()) {
    if (std::ranges::any_of(tokens, [](const std::string& token) { return token.ends_with(".txt"); })) {
      train.fail("new_special_tokens", "the file is not read; list the tokens themselves");
    }
    model.vocabulary = round_up(model.vocabulary + std::ssize(tokens), 128);
  }
  if (model.quantization.packs()) {
    model.quantization.compute_dtype = model.dtype;
  } else if (model.quantization.method == Quantization::Method::none) {
    model.quantization = read_bitsandbytes(train, model.dtype);
    // QuantizeArguments.get_modules_to_not_convert spares the routers.
    if (model.experts() != nullptr) model.quantization.spares_routers = true;
  }
  // model/models/qwen.py, Qwen2VLLoader.get_model, tells transformers where each of Qwen's towers embeds its patches.
  if (model.vision) model.vision->has_input_hook = true;
  for (LayerSpec& layer : model.layers) {  // The same file's patch_Qwen3VLMoeTextExperts_dtype.
    if (auto* experts = std::get_if<ExpertsSpec>(&layer.feed_forward)) experts->casts_output = model.vision.has_value();
  }
  if (sources.hardware.device.platform == Platform::ascend) model.fused = npu_kernels(sources, model);
  return model;
}

bool has_own_loader(const Sources& sources, const Job& job) {
  return Release(sources.stack).packs_and_deals_samples() && !job.is<Kto>() && !job.is<RewardModelling>();
}

Recipe recipe_for(const Sources& sources, const Scenario& scenario) {
  const Release release(sources.stack);
  const Job& job = scenario.job;
  const bool has_ring = job.sequence.ring_ranks > 1;
  Recipe recipe{
      // model/utils.py, get_default_device_map.
      .loads_on_host = job.fsdp() != nullptr,
      .casts_after_adapters = casts_of_adapters(sources, scenario),
      // utils/transformers_utils.py, get_n_params_grads.
      .gathers_to_count = true,
      .keeps_kv_cache = !release.turns_cache_off(),
      .marks_experts_as_leaves = has_habit("leaves", scenario.model, &sources.stack),
      // rlhf_trainers/rlhf_mixin.py, __init__, calls `disable_dropout_in_model`.
      .adapters_drop_out = sources.command != "rlhf",
      // rlhf_trainers/dpo_trainer.py, compute_ref_log_probs, and TRL's KTOTrainer.get_batch_loss_metrics.
      .reference_bypasses_ddp = true,
      // sequence_parallel/sequence_parallel.py, pad.
      .padding_multiple = job.sequence.ranks() * (has_ring ? 2 : 1),
      .holds_next_batch =
          !has_own_loader(sources, job) || Fields(sources.train).count("dataloader_num_workers", 1, {.least = 0}) > 0,
      .loss = loss_of(sources, scenario),
  };
  recipe.selects_states = selects_states(sources, scenario);
  if (scenario.model.vision) recipe.tower = tower_habits(sources, scenario);
  const bool is_widened = job.fsdp() != nullptr && job.fsdp()->version == 2 && release.widens_for_fsdp_on_npu() &&
                          sources.hardware.device.platform == Platform::ascend;
  if (is_widened) recipe.casts_after_adapters.push_back({Cast::Of::all, DType::fp32});
  return recipe;
}

}  // namespace memplan::swift
