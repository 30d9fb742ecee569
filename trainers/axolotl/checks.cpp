#include "trainers/axolotl/checks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "support/text.hpp"
#include "trainers/axolotl/adapter.hpp"
#include "trainers/axolotl/config.hpp"
#include "trainers/axolotl/fsdp.hpp"
#include "trainers/axolotl/job.hpp"
#include "trainers/axolotl/recipe.hpp"
#include "trainers/common/data.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/common/training_arguments.hpp"

// What Axolotl refuses is in utils/schemas/validation.py.
namespace memplan::axolotl {
namespace {

void refuse_other_model(const Sources& sources) {
  const Fields train(sources.train);
  if (train.text("base_model_config", train.text("base_model")) != train.text("base_model")) {
    train.fail("base_model_config", "another model's config is not modelled");
  }
  const std::string loader = train.text("model_type", "AutoModelForCausalLM");
  const bool scores = train.flag("reward_model");
  if (scores && !train.has("model_type") && !since(sources, {0, 16})) {
    train.fail("model_type", "missing; before 0.16, a reward model needs AutoModelForSequenceClassification");
  }
  const bool generates = sources.model->vision ? loader.starts_with("Auto") || loader.ends_with("Generation")
                                               : loader.ends_with("ForCausalLM");
  const bool is_usual = scores ? !train.has("model_type") || loader.ends_with("SequenceClassification") : generates;
  if (!is_usual) train.fail("model_type", "loading the model as this class is not modelled");
  const Fields changes = train.section("model_config");
  for (const std::string& key : changes.keys()) {
    constexpr std::array kKnown = {"output_router_logits", "router_aux_loss_coef", "max_position_embeddings",
                                   "rope_scaling",         "rope_theta",           "rope_parameters"};
    if (std::ranges::count(kKnown, key) == 0) changes.fail(key, "not modelled here; change it in config.json");
  }
  train.choice("experts_implementation", {"grouped_mm"});
  train.choice("device_map", {"auto", "sequential", "cuda"});
}

void refuse_for_losses(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  const bool cuts = uses_cut_cross_entropy(sources);
  if (int{cuts} + int{job.uses_liger} + int{train.flag("liger_cross_entropy")} +
          int{train.flag("chunked_cross_entropy")} >
      1) {
    train.fail("plugins", "Axolotl takes only one of Cut Cross-Entropy, the chunked loss and Liger's two losses");
  }
  if (cuts && (!scenario.cluster.device.has_bf16 || scenario.cluster.device.platform != Platform::cuda ||
               model.dtype == DType::fp32)) {
    train.fail("plugins", "Cut Cross-Entropy needs 16-bit weights, and a CUDA card from Ampere on");
  }
  if ((job.uses_liger || train.flag("liger_cross_entropy")) && !scenario.stack.behaviour.liger_knows_model) {
    train.fail("plugins", fmt::format("Liger's loss is not modelled for {} models", model.family->type));
  }
  const LigerParts& liger = model.family->ecosystem.liger;
  for (const char* key : {"liger_rope", "liger_rms_norm", "liger_layer_norm", "liger_glu_activation"}) {
    if (train.flag(key) && !liger.loss && !liger.norms) {
      train.fail(key, fmt::format("Liger's kernels for {} models are not modelled", model.family->type));
    }
  }
  // integrations/liger/plugin.py has an MLP of its own for Gemma 4 until Liger knows the family, with one width.
  const auto* last = std::get_if<MlpSpec>(&model.layers.back().feed_forward);
  if (model.liger.mlp && last != nullptr && last->width != model.mlp()->width &&
      !scenario.stack.is_at_least("liger-kernel", {0, 8, 1})) {
    train.fail("liger_glu_activation",
               "with this Liger, Axolotl builds the model's later MLPs too narrow for their weights; set it to false");
  }
}

void refuse_for_fsdp(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  const Quantization& weights = scenario.model.quantization;
  if (job.tuning == Tuning::lora && job.is<RewardModelling>()) {
    train.fail("reward_model", "not modelled with an adapter under FSDP");
  }
  if (job.lora.is_dora || !job.lora.whole_modules.empty()) {
    train.fail(job.lora.is_dora ? "peft_use_dora" : "lora_modules_to_save", "not modelled under FSDP");
  }
  // utils/schemas/config.py, check_multigpu_lora_kernels.
  for (const char* key : kLoraKernelKeys) {
    if (train.flag(key) && job.fsdp()->version == 1 && scenario.cluster.ranks > 1) {
      train.fail(key, "Axolotl refuses its LoRA kernels under FSDP 1; set it to false, or use fsdp_version: 2");
    }
  }
  if (weights.packs() && weights.method != Quantization::Method::bnb4) {
    train.fail("fsdp_config", "of quantized weights, only load_in_4bit is modelled under FSDP");
  }
  if (job.fsdp()->version == 2 && weights.packs() && train.is_active("rl")) {
    train.fail("load_in_4bit", "Axolotl refuses it under FSDP 2 with rl");
  }
  const bool needs_staging = job.fsdp()->version == 2 && weights.packs() && since(sources, {0, 19}) &&
                             !train.flag("qlora_sharded_model_loading", since(sources, {0, 20}));
  if (job.fsdp()->fills_from_rank0 && (needs_staging || train.text("model_quantization_config") == "Mxfp4Config")) {
    train.fail("fsdp_config", "Axolotl refuses cpu_ram_efficient_loading for these quantized weights");
  }
}

void refuse_for_ascend(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const std::string attention = named_attention(train);
  if ((!attention.empty() && attention != "eager") || scenario.model.quantization.packs() ||
      train.text("optimizer").ends_with("bit")) {
    train.fail("base_model", "on Ascend, Axolotl refuses quantization, 8-bit optimizers, and naming flash or sdpa");
  }
  const LoraKernels& kernels = scenario.job.lora.kernels;
  if (kernels.mlp || kernels.qkv || kernels.output) {
    train.fail("lora_mlp_kernel", "Axolotl's LoRA kernels need CUDA; set it to false");
  }
}

}  // namespace

void refuse_inputs(const Sources& sources) {
  const Fields train(sources.train);
  for (const std::string& plugin : train.list("plugins")) {
    const bool only_logs = plugin.ends_with(".SwanLabPlugin") || plugin.ends_with(".LMEvalPlugin");
    if (plugin != kLigerPlugin && plugin != kCutPlugin && !only_logs) {
      train.fail("plugins", plugin + " is not modelled");
    }
  }
  if (sources.accelerate && Fields(*sources.accelerate).text("distributed_type") == "FSDP") {
    throw InputError(sources.accelerate->source() +
                     ": FSDP in the launcher's config is not modelled for Axolotl; move it to fsdp_config in its own");
  }
  // loaders/model.py, _configure_zero3_memory_efficient_loading.
  if (!train.is_active("deepspeed") && sources.accelerate &&
      Fields(*sources.accelerate).section("deepspeed_config").text("zero_stage") == "3") {
    throw InputError(sources.accelerate->source() +
                     ": Axolotl stops at ZeRO-3 in the launcher's config; name a DeepSpeed JSON under deepspeed in "
                     "its own");
  }
  refuse_other_model(sources);
  if (!train.is_active("fsdp_config") && train.count("dp_shard_size", 1) > 1) {
    train.fail("dp_shard_size", "Axolotl needs fsdp_config with it");
  }
  if (since(sources, {0, 17}) && train.has("attn_implementation") && train.flag("flash_attention")) {
    train.fail("flash_attention", "from 0.17 on, Axolotl refuses it beside attn_implementation; keep one");
  }
  if (train.is_active("rl") && train.flag("sample_packing")) train.fail("sample_packing", "Axolotl refuses it with rl");
  if (train.text("rl") == "kto" && train.count("micro_batch_size", 1) == 1) {
    train.fail("micro_batch_size", "KTO pairs each prompt with another's answer, so it needs 2 or more");
  }
  if (train.flag("reinit_weights") && (train.is_active("adapter") || train.is_active("rl"))) {
    train.fail("reinit_weights", "not modelled with an adapter or with rl");
  }
  if (train.is_active(kUnfrozen) && train.is_active("adapter")) {
    // utils/freeze.py, freeze_layers_except, matches from the start of PEFT's names.
    const bool matches_nothing = std::ranges::all_of(train.list(kUnfrozen), [](const std::string& pattern) {
      const std::string_view start = std::string_view(pattern).substr(pattern.starts_with('^') ? 1 : 0);
      return start.starts_with("model") || start.starts_with("lm_head");
    });
    train.fail(kUnfrozen, matches_nothing ? "with an adapter, every name begins with base_model, so these patterns "
                                            "freeze everything and the job learns nothing; remove the key"
                                          : "not modelled with an adapter");
  }
  if (train.is_active(kUnfrozen) && asks_for_reentry(train).value_or(false)) {
    train.fail(kUnfrozen, "Axolotl refuses it with use_reentrant: true");
  }
  // core/builders/causal.py, get_post_trainer_create_callbacks.
  const bool has_logger = std::ranges::any_of(std::array{"wandb_project", "use_wandb", "mlflow_experiment_name",
                                                         "use_mlflow", "comet_project_name", "use_comet"},
                                              [&](const char* key) { return train.is_active(key); });
  if (has_logger && train.is_active("eval_table_size")) {
    train.fail("eval_table_size", "generating the table for the logger is not modelled");
  }
  if (std::ranges::count(train.list("dpo_loss_type"), "sft") > 0) train.fail("dpo_loss_type", "sft is not modelled");
}

void refuse_combinations(const Sources& sources, const Scenario& scenario) {
  const Fields train(sources.train);
  const Job& job = scenario.job;
  if (scenario.cluster.device.platform == Platform::ascend) refuse_for_ascend(sources, scenario);
  if (job.attention == Attention::flash) {
    const char* key = train.has("attn_implementation") ? "attn_implementation" : "flash_attention";
    refuse_flash_attention(train, key, scenario.cluster.device, job, scenario.model);
    if (job.deepspeed() != nullptr && job.deepspeed()->builds_in_fp32) {
      train.fail(key,
                 "FlashAttention-2 fails on the float32 weights that ZeRO-3 builds here; in DeepSpeed's config, set "
                 "`enabled` to true under bf16 or fp16, as zero3_bf16.json does");
    }
  }
  // deepspeed/runtime/zero/partition_parameters.py, _all_gather_dtype, stops in the reference's first pass.
  if (const DeepSpeed* zero = job.deepspeed();
      zero != nullptr && zero->builds_in_fp32 && zero->persistence_threshold > 0 &&
      job.reference == Reference::adapters_off && scenario.stack.behaviour.stage3_casts_adapters) {
    train.fail("deepspeed",
               "with rl and an adapter, this ZeRO-3 fails on the float32 weights that it builds here; in DeepSpeed's "
               "config, set `enabled` to true under bf16 or fp16, as zero3_bf16.json does");
  }
  // loaders/model.py, _reinitialize_classification_head, reads a head that ZeRO-3 has already sharded.
  if (job.is<RewardModelling>() && job.zero_stage() == 3 && !scenario.model.quantization.packs() &&
      since(sources, {0, 17})) {
    train.fail("reward_model", "from 0.17 on, Axolotl cannot load a reward model under ZeRO-3; use ZeRO-2 or FSDP");
  }
  const bool trains_fp16_weights = job.tuning == Tuning::full || !job.lora.whole_modules.empty();
  if (job.half_precision == DType::fp16 && job.data_parallel() && trains_fp16_weights) {
    train.fail("fp16", "PyTorch cannot unscale the gradients of the 16-bit weights that Axolotl loads; use DeepSpeed");
  }
  if (job.deepspeed() && job.deepspeed()->tensor_ranks > 1) {
    train.fail("deepspeed", "tensor_parallel is not modelled under Axolotl");
  }
  if (job.zero_stage() == 3 && scenario.model.quantization.packs() && !train.flag("load_in_4bit")) {
    train.fail("deepspeed", "of quantized weights, only load_in_4bit is modelled under ZeRO-3");
  }
  // TRL's models/modeling_base.py, create_reference_model.
  if (job.is<Kto>() && scenario.reference && job.zero_stage() == 3 && pinned_trl(sources) < Version{1, 2}) {
    train.fail("deepspeed", "before 0.17, Axolotl cannot make KTO's reference under ZeRO-3; use an adapter, or ZeRO-2");
  }
  if (train.is_active("rl") && train.flag("load_in_4bit") && scenario.cluster.ranks > 1 && job.checkpoints &&
      asks_for_reentry(train).value_or(false)) {
    train.fail("gradient_checkpointing_kwargs",
               "Axolotl refuses reentrant checkpoints for rl with qlora on several devices");
  }
  if (!job.choices.empty()) refuse_unknown_names(train, kUnfrozen, scenario);
  refuse_for_losses(sources, scenario);
  if (job.fsdp()) refuse_for_fsdp(sources, scenario);
  refuse_for_back_end(train, scenario);
}

void add_own_hazards(const Sources& sources, Scenario& scenario) {
  const Severity severity = sources.stack.is_guessed("axolotl") ? Severity::doubt : Severity::crash;
  if (has_removed_fsdp_keys(sources)) {
    scenario.hazards.push_back({kRemovedFsdp,
                                "from 0.20 on, Axolotl stops at the fsdp list and at the other keys of FSDP 1; use "
                                "fsdp_version: 2 without them, or name an older release, as in --stack axolotl=0.19.0",
                                severity});
  }
  if (scenario.model.mamba() != nullptr && scenario.job.packs && !scenario.stack.behaviour.has_mamba_kernels &&
      !Fields(sources.train).flag("use_kernels")) {
    scenario.hazards.push_back({"model_cannot_load",
                                "Axolotl packs samples for Mamba layers only with mamba-ssm; install it and name it in "
                                "--stack, or turn sample_packing off"});
  }
  // monkeypatch/gradient_checkpointing/offload_cpu.py detaches only a layer's first input.
  if (scenario.model.layer_embeddings.width > 0 && scenario.job.checkpoints &&
      scenario.job.checkpointing == Checkpointing::offloaded &&
      Fields(sources.train).text("activation_offloading") != "hidden_states") {
    scenario.hazards.push_back({"offloaded_layer_inputs",
                                "this form of offloading goes backward through the model's per-layer embeddings more "
                                "than once, which fails; choose another activation_offloading"});
  }
  // With packing, the mask is left out, and modeling_glm_moe_dsa.py, GlmMoeDsaAttention.forward, indexes it.
  if (scenario.model.has_sparse_attention() && scenario.job.packs && scenario.job.attention == Attention::sdpa) {
    scenario.hazards.push_back({"model_cannot_load",
                                "this model's indexer needs a mask, which Axolotl leaves out of a packed batch under "
                                "SDPA; turn sample_packing off"});
  }
  const LoraKernels& kernels = scenario.job.lora.kernels;
  if ((kernels.qkv || kernels.output) && has_habit("unpatchable", scenario.model)) {
    scenario.hazards.push_back({kKernelsFail,
                                fmt::format("Axolotl cannot put its LoRA kernels into the attention of {} models, and "
                                            "stops; set lora_qkv_kernel and lora_o_kernel to false",
                                            scenario.model.family->type),
                                severity});
  }
  // cut_cross_entropy/cce.py, LinearCrossEntropyFunction.backward, releases a head that ZeRO-3 still holds.
  if (scenario.job.zero_stage() == 3 && std::holds_alternative<CutCrossEntropy>(scenario.job.recipe.loss)) {
    scenario.hazards.push_back({"zero3_cut_cross_entropy",
                                "some versions of Cut Cross-Entropy fail in the first backward pass under ZeRO-3; "
                                "Liger's fused loss and FSDP 2 do not",
                                since(sources, {0, 20}) ? Severity::tight : Severity::crash});
  }
  if (Fields(sources.train).flag("use_kernels") && scenario.model.experts()) {
    scenario.hazards.push_back(
        {"hub_kernels_assumed",
         "use_kernels may replace the experts with a kernel from the Hub, which is taken to need "
         "what transformers' own code does",
         Severity::tight});
  }
}

}  // namespace memplan::axolotl
