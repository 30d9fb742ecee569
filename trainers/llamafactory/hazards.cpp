#include "trainers/llamafactory/hazards.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "model_specs/job/trainer.hpp"
#include "support/fields.hpp"
#include "trainers/common/back_end_hazards.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/llamafactory/keys.hpp"
#include "trainers/llamafactory/media.hpp"
#include "trainers/llamafactory/methods.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

constexpr const char* kPrecision = "precision_missing";
constexpr const char* kLayerInputs = "offloaded_layer_inputs";
constexpr const char* kKtoCheckpoints = "fsdp_kto_checkpoints";
constexpr const char* kPacking = "packed_length_uneven";

// hparams/parser.py, read_args and get_train_args.
std::string launch_failure(const Sources& sources, const Scenario& scenario) {
  const Launch& launch = sources.launch;
  const Release release(sources.stack);
  if (!launch.is_pasted) return "";
  if (launch.has_config && launch.passes_local_rank) {
    return "the launcher puts --local_rank before the config file, which LLaMA-Factory then does not read; use "
           "llamafactory-cli or torchrun";
  }
  if (launch.has_overrides && !release.takes_overrides()) {
    return "LLaMA-Factory takes key=value after a config from 0.9.3 on; put them in the file";
  }
  if (launch.has_config && release.misreads_json() && scenario.config.ends_with(".json")) {
    return "LLaMA-Factory 0.9.5 cannot read a JSON config; give the same file the ending .yaml";
  }
  const bool is_alone = launch.launcher == Launcher::python ||
                        (launch.launcher == Launcher::trainers && launch.visible_devices == 1 &&
                         scenario.cluster.ranks == 1 && !is_enabled(sources.environment, "FORCE_TORCHRUN"));
  // launcher.py, launch, joins the arguments and splits them again.
  const bool uses_torchrun =
      launch.launcher == Launcher::trainers && (scenario.cluster.ranks > 1 || !scenario.job.data_parallel() ||
                                                is_enabled(sources.environment, "FORCE_TORCHRUN"));
  if (uses_torchrun && launch.has_spaces && !scenario.job.is<Chat>()) {
    return "llamafactory-cli splits an argument that has a space when it starts torchrun; put that value in a config "
           "file";
  }
  // accelerate's commands/launch.py, launch_command, starts a plain process unless the job is distributed.
  if (launch.launcher == Launcher::accelerate && scenario.job.deepspeed() && scenario.cluster.ranks == 1 &&
      !(sources.accelerate && Fields(*sources.accelerate).text("distributed_type") == "DEEPSPEED")) {
    return "DeepSpeed needs a distributed launch even on one device; use torchrun in place of accelerate launch";
  }
  if (is_alone && scenario.job.deepspeed()) {
    return "DeepSpeed needs a launcher even on one device; start llamafactory-cli with FORCE_TORCHRUN=1";
  }
  return "";
}

bool has_pictures(const Media& media) { return media.images.count + media.frames.count + media.dummy.count > 0; }

// model/adapter.py, init_adapter, widens what trains. Without autocast, nothing narrows it again.
bool lacks_precision(const Scenario& scenario) {
  const Job& job = scenario.job;
  if (job.half_precision || job.is<Chat>() || job.megatron()) return false;
  const bool is_all_wide = scenario.model.dtype == DType::fp32 || job.zero_stage() == 3;
  const bool widens_layers = job.recipe.widens_trainable && job.tuning != Tuning::lora;
  if (job.attention == Attention::flash && scenario.cluster.device.platform == Platform::cuda) {
    return is_all_wide || widens_layers;
  }
  return widens_layers && !is_all_wide &&
         (job.tuning == Tuning::freeze || (has_pictures(scenario.media) && job.frozen.tower != job.frozen.projector));
}

// data/collator.py, SFTDataCollatorWith4DAttentionMask, gives the model a square mask. Mamba layers and a loss that
// picks out the real tokens (modeling_gemma3.py, Gemma3ForConditionalGeneration.forward) take it for one of padding.
bool misreads_square_mask(const Scenario& scenario) {
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  if (!job.separates_packed || job.attention == Attention::flash) return false;
  const bool passes_labels = !std::holds_alternative<TokenLosses>(job.recipe.loss);
  const bool picks_real_tokens = is_masked(model.head.loss) && !scenario.stack.behaviour.family_shares_loss;
  return model.mamba() != nullptr || (picks_real_tokens && passes_labels && !model.liger.loss);
}

void add_collator_hazards(Scenario& scenario) {
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  const bool has_3d_positions = model.vision && model.vision->frames > 1;
  if (job.is<Supervised>() && job.packs && !job.megatron() && !has_3d_positions && !job.recipe.flattens_packed_rows &&
      Release(scenario.stack).packs_positions() && job.cutoff % job.recipe.padding_multiple != 0) {
    scenario.hazards.push_back(
        {kPacking,
         fmt::format(
             "the collator pads a packed row and not its positions, so the first step fails; set cutoff_len: {}",
             round_up(job.cutoff, job.recipe.padding_multiple))});
  }
  if (misreads_square_mask(scenario)) {
    scenario.hazards.push_back({"packed_mask_misread",
                                "this model cannot take the mask that neat_packing makes, so the first step fails; set "
                                "neat_packing: false"});
  }
  if (job.is<Kto>() && has_pictures(scenario.media) && needs_token_types(model, scenario.stack)) {
    scenario.hazards.push_back({"kto_with_pictures",
                                "KTO passes this model neither positions nor mm_token_type_ids, without which it "
                                "stops; use a transformers before 5.4"});
  }
}

}  // namespace

void mend_hazard(const std::string& id, Sources& sources) {
  if (id == kLayerInputs) sources = sources.trainer->apply(sources, {.recompute = Recompute::on});
  if (id == kKtoCheckpoints || id == kLentKeysLeak) {
    sources = sources.trainer->apply(sources, {.recompute = Recompute::on, .reenters = false});
  }
  if (id == kOptimizerHazard) sources.train.set("optim", "adamw_torch");
  if (id == kPrecision) sources.train.set(sources.hardware.device.has_bf16 ? "bf16" : "fp16", true);
  if (id != kPacking) return;
  const Job job = resolve(sources).job;
  sources.train.set("cutoff_len", round_up(job.cutoff, job.recipe.padding_multiple));
}

void add_hazards(const Sources& sources, Scenario& scenario) {
  const Job& job = scenario.job;
  const ModelSpec& model = scenario.model;
  add_start_hazards(sources, train_keys(), scenario);
  if (const std::string failure = launch_failure(sources, scenario); !failure.empty()) {
    scenario.hazards.push_back({"launch_fails", failure});
  }
  if (sources.launch.is_pasted && !job.is<Chat>() && !Fields(sources.train).has("do_train")) {
    scenario.warnings.push_back(
        {"training_assumed",
         "the command has no do_train, so LLaMA-Factory would not train; the figures are for the job with it"});
  }
  const bool freezes_layers = job.tuning == Tuning::lora ||
                              (job.tuning == Tuning::freeze && std::ranges::count(job.freeze.modules, "all") == 0);
  add_back_end_hazards(sources, freezes_layers, scenario);
  add_collator_hazards(scenario);
  // model/model_utils/checkpointing.py, UnslothGradientCheckpointing.backward, detaches only a layer's first input.
  if (model.layer_embeddings.width > 0 && job.checkpoints && job.checkpointing == Checkpointing::offloaded) {
    scenario.hazards.push_back({kLayerInputs,
                                "offloaded checkpoints go backward through this model's per-layer embeddings more "
                                "than once, which fails; set use_unsloth_gc: false"});
  }
  // model/model_utils/visual.py, configure_visual_model, puts `hidden_size` where TRL's ValueHead looks for it, but not
  // in the config of a thinker.
  if (job.is<RewardModelling>() && model.family->root_key != nullptr) {
    scenario.hazards.push_back(
        {"model_cannot_load", "LLaMA-Factory cannot give this model a value head, so it cannot be a reward model"});
  }
  // model/patcher.py, patch_valuehead_model, finds no embeddings in a PEFT model.
  if (job.is<RewardModelling>() && job.tuning == Tuning::lora && job.adds_embedding_noise) {
    scenario.hazards.push_back({"neftune_with_value_head",
                                "NEFTune cannot find the embeddings of a reward model with adapters, so the trainer "
                                "stops as it starts; set neftune_noise_alpha: null"});
  }
  // train/kto/trainer.py, concatenated_forward, ends with a pass under no_grad. FSDP 1 then keeps that pass's views
  // of the weights (torch/distributed/fsdp/_flat_param.py, FlatParamHandle._use_unsharded_views).
  if (job.is<Kto>() && job.fsdp() != nullptr && job.fsdp()->version == 1 && job.tuning != Tuning::lora &&
      job.checkpoints && job.checkpointing != Checkpointing::non_reentrant) {
    scenario.hazards.push_back({kKtoCheckpoints,
                                "with KTO under FSDP 1, the gradients of reentrant checkpoints do not reach the "
                                "shards; set use_reentrant_gc: false and use_unsloth_gc: false"});
  }
  if (lacks_precision(scenario)) {
    scenario.hazards.push_back({kPrecision,
                                "without bf16 or fp16, float32 tensors meet layers or kernels that take only 16 bits, "
                                "so the first step fails; set one of them to true"});
  }

  // Liger's transformers/monkey_patch.py, apply_liger_kernel_to_qwen3_5.
  if (model.liger.cross_entropy && model.delta_rule() != nullptr && model.vision &&
      parse_version(sources.stack.versions.at("liger-kernel")) == Version{0, 8, 0}) {
    scenario.hazards.push_back({"model_cannot_load",
                                "at this stage, Liger 0.8.0 imports a function for this model that it does not have; "
                                "use Liger 0.8.1 or later"});
  }
  // model/patcher.py, patch_config.
  if (model.uses_remote_code && model.vision && model.vision->kind == VisionSpec::Kind::intern) {
    scenario.hazards.push_back({"model_cannot_load",
                                "LLaMA-Factory takes InternVL only as a checkpoint whose name ends in -hf; use one of "
                                "those, or --trainer swift"});
  }
  // transformers 4's modeling files, `_update_causal_mask`.
  if (job.recipe.keeps_kv_cache && !job.checkpoints && !job.is<Chat>() && !job.packs &&
      job.attention == Attention::flash && !model.family->flash_takes_padded_cache) {
    scenario.hazards.push_back(
        {"flash_refuses_padding",
         "this LLaMA-Factory leaves the KV cache on, with which the model refuses padded batches under "
         "FlashAttention-2; turn checkpointing on"});
  }
  // model/model_utils/attention.py, configure_attn_implementation, imports `load_and_register_kernel`.
  if (model.attention() != nullptr && model.attention()->has_sinks && Release(sources.stack).fuses_attention_sinks() &&
      sources.stack.is_at_least("transformers", {5})) {
    scenario.hazards.push_back(
        {"model_cannot_load",
         "for this model LLaMA-Factory imports a function that transformers 5 lacks; use transformers 4.57.1"});
  }
}

}  // namespace memplan::llamafactory
