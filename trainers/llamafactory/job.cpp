#include "trainers/llamafactory/job.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/text.hpp"
#include "trainers/common/data.hpp"
#include "trainers/common/families.hpp"
#include "trainers/common/refusals.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/llamafactory/attention.hpp"
#include "trainers/llamafactory/megatron.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

Freeze read_freeze(const Fields& train, const ModelSpec& model) {
  Freeze freeze{.layers = train.count("freeze_trainable_layers", 2, {-(1 << 20), 1 << 20}),
                .modules = train.list("freeze_trainable_modules", "all"),
                .extra_modules = train.list("freeze_extra_modules")};
  freeze.layers = std::clamp(freeze.layers, -model.depth(), model.depth());
  return freeze;
}

// Mirrors model/model_utils/moe.py, configure_moe, which names the model types one by one.
bool adds_balancing_loss(const Fields& train, const Sources& sources) {
  const std::string_view experts = sources.model->names.experts_class;
  const bool is_long_known = experts == "MixtralSparseMoeBlock" || experts == "Qwen2MoeSparseMoeBlock";
  if (Release(sources.stack).always_balances_experts()) return is_long_known;
  return train.is_active("moe_aux_loss_coef") && (is_long_known || experts == "Qwen3MoeSparseMoeBlock");
}

bool is_listed_for_liger(std::string_view key, const ModelSpec& model) {
  static const Table kTable = trainers_table("llamafactory/liger.tsv");
  return lists_family(kTable, key, model);
}

void read_liger(const Fields& train, const Sources& sources, Job& job, Warnings& warnings) {
  const ModelSpec& model = *sources.model;
  const bool is_trainers = train.flag("use_liger_kernel");
  if (!is_trainers && !train.flag("enable_liger_kernel")) return;
  const char* key = is_trainers ? "use_liger_kernel" : "enable_liger_kernel";
  if (is_trainers && !is_language_modelling(job.objective)) {
    train.fail(key, "the Trainer's switch is modelled only for sft and pt");
  }
  if (!model.family->ecosystem.liger.loss && (has_own_liger_switch(model) || is_listed_for_liger(key, model))) {
    train.fail(key, fmt::format("Liger's kernels for {} models are not modelled; turn it off for an upper bound",
                                model.family->type));
  }
  job.uses_liger = sources.stack.behaviour.liger_knows_model && (is_trainers || has_own_liger_switch(model));
  if (job.uses_liger) return;
  warnings.push_back(
      {"liger_inactive", fmt::format("LLaMA-Factory does not apply Liger to {} models", model.family->type)});
}

void read_kernels(const Fields& train, const Sources& sources, Job& job, Warnings& warnings) {
  const ModelSpec& model = *sources.model;
  job.attention = read_attention(sources);
  if (job.attention == Attention::flash) {
    refuse_flash_attention(train, "flash_attn", sources.hardware.device, job, model);
  } else if (train.text("flash_attn") == "fa2" && !asks_for_megatron(sources)) {
    warnings.push_back(
        {"flash_attention_inactive",
         fmt::format(
             "flash_attn: fa2 is not available with this device, model or installation, so the job runs with {}",
             job.attention == Attention::sdpa ? "SDPA" : "eager attention")});
  }
  if (!job.is<Chat>()) read_liger(train, sources, job, warnings);
  if (!model.delta_rule()) return;
  job.uses_linear_attention_kernels =
      sources.stack.behaviour.has_linear_attention_kernels && sources.hardware.device.platform == Platform::cuda;
  if (!needs_linear_attention_kernels(sources) || job.attention != Attention::flash ||
      job.uses_linear_attention_kernels) {
    return;
  }
  job.uses_linear_attention_kernels = true;
  warnings.push_back({"linear_attention_kernels_assumed",
                      "with fa2 this model runs only with flash-linear-attention, so that is taken to be installed"});
}

void read_checkpointing(const Fields& train, Job& job, Warnings& warnings) {
  job.checkpoints = !train.flag("disable_gradient_checkpointing");
  if (!train.flag("use_reentrant_gc", true)) job.checkpointing = Checkpointing::non_reentrant;
  if (train.flag("use_unsloth_gc")) job.checkpointing = Checkpointing::offloaded;
  if (!job.checkpoints && train.flag("gradient_checkpointing")) {
    train.fail("gradient_checkpointing", "contradicts disable_gradient_checkpointing; keep one");
  }
  // The Trainer then turns checkpointing on again, with its own arguments (transformers' trainer.py, Trainer.train).
  if (train.flag("gradient_checkpointing") && job.checkpointing != Checkpointing::offloaded) {
    job.checkpointing =
        asks_for_reentry(train).value_or(true) ? Checkpointing::reentrant : Checkpointing::non_reentrant;
  }
  if (job.checkpoints && !train.flag("gradient_checkpointing", true)) {
    warnings.push_back({"checkpointing_still_on",
                        "gradient_checkpointing: false does nothing; the switch is disable_gradient_checkpointing"});
  }
}

void read_tuning(const Fields& train, const ModelSpec& model, Job& job) {
  job.tuning = choose<Tuning>(train, "finetuning_type",
                              {{"lora", Tuning::lora}, {"full", Tuning::full}, {"freeze", Tuning::freeze}});
  if (job.tuning == Tuning::lora) job.lora = read_lora(train);
  if (job.tuning == Tuning::freeze) job.freeze = read_freeze(train, model);
  if (job.tuning != Tuning::lora && train.flag("use_dora")) train.fail("use_dora", "needs finetuning_type: lora");
  const bool trains_projector_alone = train.flag("train_mm_proj_only");
  job.frozen = {.tower = trains_projector_alone || train.flag("freeze_vision_tower", true),
                .projector = !trains_projector_alone && train.flag("freeze_multi_modal_projector", true),
                .language_model = trains_projector_alone || train.flag("freeze_language_model")};
}

Reference read_reference(const Fields& train, const Job& job) {
  const std::string loss = train.choice("pref_loss", {"sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo"});
  if (job.is<Supervised>() && train.flag("use_asft_loss")) return Reference::copy;
  if (!job.is<Kto>() && (!job.is<Dpo>() || loss == "orpo" || loss == "simpo")) return Reference::none;
  return job.tuning == Tuning::lora && !train.has("ref_model") ? Reference::adapters_off : Reference::copy;
}

Count read_cutoff(const Fields& train) {
  constexpr Range kLength{2, kLongestSample};
  if (train.has("cutoff_len") || !(train.has("max_source_length") || train.has("max_target_length"))) {
    return train.count("cutoff_len", 2048, kLength);
  }
  constexpr Range kHalf{1, kLongestSample / 2};
  return train.count("max_source_length", 512, kHalf) + train.count("max_target_length", 512, kHalf);
}

void read_packing(const Fields& train, Job& job) {
  job.separates_packed = train.flag("neat_packing");
  if (job.separates_packed && !job.is<Supervised>()) train.fail("neat_packing", "needs stage: sft");
  job.packs =
      job.separates_packed || (is_language_modelling(job.objective) && train.flag("packing", job.is<Pretraining>()));
}

Count longest_written(const Dataset& data) {
  Count longest = 0;
  for (const Split* split : {&data.train, &data.eval}) {
    for (const Row& row : split->rows) longest = std::max<Count>({longest, row.tokens, row.other_tokens});
  }
  return longest;
}

bool exports(const Sources& sources) {
  const Fields train(sources.train);
  return sources.command == "export" ||
         (!sources.launch.is_pasted && train.has("export_dir") && !train.has("do_train"));
}

bool only_predicts(const Fields& train) { return train.flag("do_predict") && !train.flag("do_train"); }

// train/tuner.py, export_model, or train/sft/workflow.py, run_sft, without training.
void read_task(const Fields& train, const Sources& sources, Job& job) {
  if (exports(sources)) {
    job.objective = Chat{Chat::Task::merging, train.choice("export_device", {"cpu", "auto"}) == "cpu",
                         train.count("export_size", 5, {1, 100'000}) * 1'000'000'000};
  } else if (only_predicts(train)) {
    if (!train.flag("predict_with_generate")) {
      train.fail("do_predict", "modelled only with predict_with_generate: true");
    }
    for (const char* key : {"eval_num_beams", "generation_num_beams"}) train.choice(key, {"1"});
    job.objective = Chat{Chat::Task::prediction};
    job.batch = train.count("per_device_eval_batch_size", 8, {1, kLargestBatch});
    job.half_precision = read_half_precision(train, sources.hardware.device, false);
  }
}

// One conversation at a time, with a KV cache.
Job read_chat(const Fields& train, const Sources& sources, Warnings& warnings) {
  train.choice("infer_backend", {"huggingface"});
  train.choice("stage", {"sft"});
  train.choice("num_beams", {"1"});
  if (!train.flag("use_kv_cache", true)) train.fail("use_kv_cache", "chat without a cache is not modelled");
  Job job{.objective = Chat(), .tuning = Tuning::none, .checkpoints = false, .batch = 1, .accumulation = 1};
  // chat/hf_engine.py, HuggingfaceEngine._process_args: the answer comes on top of the prompt, and is part of the next.
  job.cutoff = std::min(kLongestSample, read_cutoff(train) + train.count("max_new_tokens", 1024, {1, kLongestSample}));
  read_task(train, sources, job);
  read_kernels(train, sources, job, warnings);
  return job;
}

}  // namespace

Lora read_lora(const Fields& train) {
  Lora lora{.rank = train.count("lora_rank", 8, {1, kLargestRank}),
            .dropout = train.number("lora_dropout", 0, 0, 1),
            .targets = train.list("lora_target", "all"),
            .whole_modules = train.list("additional_target"),
            .has_own_rates = train.has("loraplus_lr_ratio"),
            .is_dora = train.flag("use_dora")};
  if (lora.targets.empty()) train.fail("lora_target", "names no module; use all");
  if (lora.targets == std::vector<std::string>{"all"}) lora.targets.clear();
  return lora;
}

Job read_job(const Sources& sources, Warnings& warnings) {
  const Fields train(sources.train);
  if (is_chat(sources)) return read_chat(train, sources, warnings);
  if (!train.flag("do_train", true)) train.fail("do_train", "a run that does not train is not modelled");

  const Device& device = sources.hardware.device;
  Job job;
  job.objective = choose<Objective>(
      train, "stage",
      {{"sft", Supervised()}, {"pt", Pretraining()}, {"dpo", Dpo()}, {"kto", Kto()}, {"rm", RewardModelling()}});
  read_tuning(train, *sources.model, job);
  job.reference = read_reference(train, job);
  job.half_precision = read_half_precision(train, device, false);
  if (is_pure_bf16(train, job) && !device.has_bf16) {
    train.fail("pure_bf16", device.name + " has no bfloat16; set bf16=false fp16=true");
  }
  read_kernels(train, sources, job, warnings);
  read_checkpointing(train, job, warnings);
  // model/model_utils/checkpointing.py, prepare_model_for_training, only warns.
  if (job.checkpoints && !sources.stack.behaviour.family_checkpoints && !train.flag("gradient_checkpointing")) {
    job.checkpoints = false;
    warnings.push_back(
        {"checkpointing_inactive", "this transformers cannot checkpoint this model, so the job runs without"});
  }
  job.adds_balancing_loss = adds_balancing_loss(train, sources);
  job.upcasts_logits = train.flag("upcast_lmhead_output");
  job.upcasts_norms = train.flag("upcast_layernorm");
  job.cutoff = read_cutoff(train);
  // data/loader.py, get_dataset, takes saved tokens as they are.
  if (sources.others.contains(kTokenized) && sources.data) {
    job.cutoff = std::max(job.cutoff, longest_written(*sources.data));
  }
  read_packing(train, job);
  read_batches(train, job, warnings);
  if (train.has("quantization_method") && !train.is_active("quantization_bit")) {
    warnings.push_back({"quantization_inactive", "quantization_method does nothing without quantization_bit"});
  }
  read_loop(sources, job);
  // LLaMA-Factory turns the search off for LoRA, and the Trainer does under checkpointing, which a value head hides.
  job.parallelism = read_ddp(train, job.tuning != Tuning::lora && (!job.checkpoints || job.is<RewardModelling>()));
  return job;
}

bool has_own_liger_switch(const ModelSpec& model) { return is_listed_for_liger("enable_liger_kernel", model); }

bool is_chat(const Sources& sources) {
  const Fields train(sources.train);
  return sources.command == "chat" || exports(sources) || only_predicts(train) ||
         (!sources.launch.is_pasted && train.has("infer_backend") && !train.has("do_train"));
}

bool is_pure_bf16(const Fields& train, const Job& job) { return !job.is<Chat>() && train.flag("pure_bf16"); }

}  // namespace memplan::llamafactory
