#include "trainers/axolotl/job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "trainers/axolotl/adapter.hpp"
#include "trainers/axolotl/config.hpp"
#include "trainers/common/activation_offload.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/training_arguments.hpp"

namespace memplan::axolotl {
namespace {

constexpr Range kBatch{1, kLargestBatch};
constexpr Range kLength{2, kLongestSample};
constexpr double kMostEvents = 1e9;

Objective read_objective(const Fields& train) {
  const std::string method = train.text("rl");
  if (method == "dpo" || method == "ipo") return Dpo();
  if (method == "kto") return Kto();
  if (train.is_active("rl")) train.fail("rl", "not modelled; dpo, ipo and kto are");
  if (train.flag("reward_model")) return RewardModelling();
  return train.is_active("pretraining_dataset") ? Objective(Pretraining()) : Supervised();
}

// All releases of FlashAttention make the same tensors. Only those from the Hub take attention sinks.
Attention read_attention(const Sources& sources) {
  const Fields train(sources.train);
  const std::string name = named_attention(train);
  const char* key = train.has("attn_implementation") ? "attn_implementation" : "flash_attention";
  if (name.empty()) return default_attention(sources);
  if (name.starts_with("kernels-community/") && name.find("flash-attn") != std::string::npos) return Attention::flash;
  const bool is_flash = name == "flash_attention_2" || name == "flash_attention_3";
  if (!is_flash && name != "sdpa" && name != "eager") {
    train.fail(key, "this kernel is not modelled; flash_attention_2, sdpa and eager are");
  }
  const Attention wanted = is_flash ? Attention::flash : name == "sdpa" ? Attention::sdpa : Attention::eager;
  // loaders/patch_manager.py, _apply_gemma_hybrid_attention, leaves the wide heads to SDPA.
  const AttentionSpec* attention = sources.model->attention();
  if (train.flag("gemma4_hybrid_attn_impl") && attention != nullptr && attention->sharing) return Attention::flash;
  if (!sources.model->offers(wanted)) {
    train.fail(key, fmt::format("not modelled for {} models", sources.model->family->type));
  }
  return wanted;
}

// utils/config/__init__.py, normalize_config, and core/builders/base.py, _configure_gradient_checkpointing.
bool reenters(const Sources& sources) {
  const Fields train(sources.train);
  if (const std::optional<bool> asked = asks_for_reentry(train)) return *asked;
  if (train.is_active("rl") || train.is_active(kUnfrozen)) return false;
  return !since(sources, {0, 21}) ||
         (sources.deepspeed && Fields(*sources.deepspeed).section("zero_optimization").count("stage", 0, {0, 3}) == 3);
}

// utils/freeze.py, freeze_layers_except and LayerNamePattern. A dot is a dot, unless a plus follows. A range of rows at
// the end only zeroes the others' gradients.
std::vector<NamedChoice> read_unfrozen(const Fields& train) {
  std::vector<NamedChoice> choices = {{.pattern = "^", .trains = false}};
  for (std::string given : train.list(kUnfrozen)) {
    const std::size_t range = given.rfind('[');
    if (given.ends_with(']') && range != std::string::npos &&
        given.find_first_not_of("0123456789:", range + 1) == given.size() - 1) {
      given.resize(range);
    }
    std::string pattern;
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (given[i] == '.' && given[i + 1] != '+') pattern += '\\';
      pattern += given[i];
    }
    choices.push_back({"^(?:" + pattern + ')', true});
  }
  return choices;
}

void read_checkpointing(const Sources& sources, Job& job) {
  const Fields train(sources.train);
  const std::string kind = train.choice("gradient_checkpointing", {"no", "yes", "offload", "unsloth"});
  std::string offloading = train.choice("activation_offloading", {"no", "yes", "legacy", "hidden_states"});
  if (kind == "offload" || kind == "unsloth") offloading = since(sources, {0, 12}) ? "yes" : "legacy";
  job.checkpoints = kind != "no";
  if (!job.checkpoints && offloading != "no") {
    train.fail("activation_offloading", "Axolotl needs gradient_checkpointing: true with it");
  }
  job.checkpointing = reenters(sources) ? Checkpointing::reentrant : Checkpointing::non_reentrant;
  if (offloading == "legacy" || offloading == "hidden_states") job.checkpointing = Checkpointing::offloaded;
  if (offloading != "yes") return;
  // core/trainers/mixins/activation_checkpointing.py wraps each layer itself, unless PEFT's model is checkpointed.
  job.activation_offload = activation_offload_of_trl(pinned_trl(sources));
  job.activation_offload->compacts_broadcasts = since(sources, {0, 18});  // _patch_trl_offload_compute_stream_clone
  // Its get_lora_act_offloading_ctx_manager notes no weights. TRL's trainers bring a manager of their own, which does.
  if (job.tuning == Tuning::lora && is_language_modelling(job.objective)) {
    job.activation_offload->spares_weights = false;
  }
  if (job.tuning != Tuning::full) return;
  job.checkpointing = Checkpointing::non_reentrant;
  for (NamedChoice& choice : job.choices) choice.sees_wrappers = true;
}

std::string eval_strategy(const Sources& sources) {
  const Fields train(sources.train);
  if (!train.is_active("val_set_size") && !train.is_active("test_datasets")) return "no";
  const bool is_timed = train.is_active("eval_steps") || train.is_active("evals_per_epoch");
  if (train.has("eval_strategy")) return train.choice("eval_strategy", {"no", "steps", "epoch"});
  return is_timed ? "steps" : since(sources, {0, 10}) ? "no" : "epoch";
}

// utils/schemas/validation.py, check_batch_flattening_fa.
void read_flattening(const Fields& train, Job& job) {
  constexpr const char* kKey = "batch_flattening";
  const bool is_possible = job.attention == Attention::flash && !job.packs;
  if (!train.is_auto(kKey) && train.flag(kKey) && !is_possible) {
    train.fail(kKey, "Axolotl takes it only with FlashAttention, and without sample_packing");
  }
  const bool is_wanted = train.is_auto(kKey) ? job.batch > 1 : train.flag(kKey);
  job.is_padding_free = is_wanted && is_possible && job.is<Supervised>() && !train.has("processor_type");
}

// Before 0.20 the ranks form a ring (monkeypatch/ring_attn/patch.py). Since then they trade heads as far as those
// divide among them (integrations/context_parallel/).
SequenceParallel read_context_parallelism(const Sources& sources, const Job& job) {
  const Fields train(sources.train);
  constexpr const char* kKey = "context_parallel_size";
  const Count ranks = train.count(kKey, 1, {1, kMostRanks});
  if (ranks == 1) return {};
  if (sources.hardware.ranks % ranks != 0) train.fail(kKey, "it has to divide the number of devices");
  if (job.attention != Attention::flash || !is_language_modelling(job.objective) || sources.model->delta_rule() ||
      train.has("processor_type")) {
    train.fail(kKey, "modelled only with flash_attention_2 in every layer, for the next-token loss on text");
  }
  using Ring = SequenceParallel::Ring;
  if (since(sources, {0, 20})) {
    const Count trading =
        std::gcd(std::gcd(ranks, sources.hardware.ranks_per_node()), sources.model->attention()->kv_heads);
    return {.head_ranks = trading, .ring_ranks = ranks / trading, .ring = Ring::gathers_all, .stacks_states = true};
  }
  if (job.packs && job.batch > 1) train.fail("micro_batch_size", "Axolotl's ring takes packed rows only one at a time");
  const bool gathers = train.text("ring_attn_func", job.packs ? "varlen_llama3" : "") == "varlen_llama3";
  return {.ring_ranks = ranks,
          .ring = gathers ? Ring::gathers_heads : Ring::passes_blocks,
          .heads_at_once = train.count("heads_k_stride", 1, {1, 1 << 10})};
}

void read_batches(const Sources& sources, Job& job) {
  const Fields train(sources.train);
  job.cutoff = train.count("sequence_len", 512, kLength);
  job.batch = train.count("micro_batch_size", 1, kBatch);
  const Count of_step = std::max<Count>(train.count("batch_size", 1, {1, 1 << 20}) / job.batch, 1);
  job.accumulation = train.count("gradient_accumulation_steps", of_step, {1, 1 << 20});
  job.packs = train.flag("sample_packing");
  read_flattening(train, job);
  if (eval_strategy(sources) == "no") return;
  if (train.count("eval_sequence_len", job.cutoff, kLength) > job.cutoff) {
    train.fail("eval_sequence_len", "evaluating on longer samples than those that train is not modelled");
  }
  // core/trainers/base.py, _create_multipack_sampler, once gave packed evaluation the training's batch size.
  const bool follows_training = job.packs && train.flag("eval_sample_packing", true) && !since(sources, {0, 21});
  job.eval_batch = follows_training ? job.batch : train.count("eval_batch_size", job.batch, kBatch);
}

// transformers' own AdamW, which older releases default to, needs no more than PyTorch's unfused one.
OptimizerKind read_optimizer(const Sources& sources) {
  using enum OptimizerKind;
  const Fields train(sources.train);
  if (!train.has("optimizer")) return since(sources, {0, 8}) ? fused_adamw : adamw;
  const auto kind = choose<OptimizerKind>(train, "optimizer",
                                          {{"adamw_torch_fused", fused_adamw},
                                           {"adamw_torch", adamw},
                                           {"adamw_hf", adamw},
                                           {"adamw_bnb_8bit", adamw_8bit},
                                           {"adamw_8bit", adamw_8bit},
                                           {"paged_adamw_8bit", paged_adamw_8bit},
                                           {"paged_adamw_32bit", paged_adamw},
                                           {"adamw_torch_8bit", torchao_adamw_8bit},
                                           {"adamw_torch_4bit", torchao_adamw_4bit},
                                           {"adafactor", adafactor},
                                           {"sgd", sgd}});
  if ((kind == sgd || is_torchao(kind)) && train.is_active("optim_args")) {
    train.fail("optim_args", "this optimizer's arguments are not modelled");
  }
  return kind;
}

void read_course(const Sources& sources, Job& job) {
  const Fields train(sources.train);
  job.adds_embedding_noise = train.has("neftune_noise_alpha");
  job.optimizer = read_optimizer(sources);
  job.decays_weights = job.optimizer == OptimizerKind::sgd && train.is_active("weight_decay");
  const Count collected = std::max<Count>(train.count("gc_steps", 0, {.least = -1}), 0);
  job.empty_cache_steps = train.count("torch_empty_cache_steps", collected, {.least = 0});
  job.saves_optimizer =
      !train.flag("save_only_model") && train.choice("save_strategy", {"epoch", "steps", "best", "no"}) != "no";
  job.resumes = train.is_active("resume_from_checkpoint") || !sources.checkpoint.empty();
  job.reloads_best = job.eval_batch && (train.flag("load_best_model_at_end") || train.has("early_stopping_patience"));
}

}  // namespace

std::string named_attention(const Fields& train) {
  if (train.has("attn_implementation")) return train.text("attn_implementation");
  if (train.flag("flash_attention")) return "flash_attention_2";
  return train.flag("sdp_attention") ? "sdpa" : train.flag("eager_attention") ? "eager" : "";
}

// utils/config/__init__.py, resolve_dtype.
std::optional<DType> read_mixed_precision(const Sources& sources) {
  const Fields train(sources.train);
  const Device& device = sources.hardware.device;
  const bool is_auto = train.is_auto("bf16") || (!train.mentions("bf16") && since(sources, {0, 5}));
  const bool asks_for_bf16 = train.flag("bfloat16") || (!is_auto && train.flag("bf16"));
  if (asks_for_bf16 && !device.has_bf16) train.fail("bf16", device.name + " has no bfloat16; set bf16: auto");
  if (asks_for_bf16 || (is_auto && device.has_bf16 && !train.flag("fp16"))) return DType::bf16;
  return train.flag("fp16", is_auto && !train.flag("float16")) ? std::optional(DType::fp16) : std::nullopt;
}

DType loaded_dtype(const Sources& sources) {
  const Fields train(sources.train);
  const bool is_half = train.flag("load_in_8bit") || train.flag("float16");
  return read_mixed_precision(sources).value_or(is_half ? DType::fp16 : DType::fp32);
}

Job read_job(const Sources& sources, Warnings& warnings) {
  const Fields train(sources.train);
  const bool adapts = train.is_active("adapter") && !train.choice("adapter", {"lora", "qlora"}).empty();
  Job job{.objective = read_objective(train), .tuning = adapts ? Tuning::lora : Tuning::full};
  if (adapts) job.lora = read_lora(sources);
  if (adapts && train.is_active("lora_model_dir") && !sources.others.contains(kSavedAdapter)) {
    warnings.push_back({"adapter_assumed", train.text("lora_model_dir") +
                                               " has no adapter_config.json here, so it is taken to have this config's "
                                               "lora_r and targets"});
  }
  const bool freezes_pictures = train.flag("freeze_mm_modules");
  job.frozen = {.tower = freezes_pictures, .projector = freezes_pictures};
  if (train.is_active(kUnfrozen)) job.choices = read_unfrozen(train);
  if (!job.choices.empty() && freezes_pictures) {
    job.choices.push_back(
        {"visual|vision_tower|vision_model|audio_tower|embed_vision|embed_audio|multi_modal_projector"});
  }
  // train.py, setup_reference_model.
  if (train.is_active("rl")) job.reference = adapts ? Reference::adapters_off : Reference::copy;
  job.half_precision = read_mixed_precision(sources);
  job.attention = read_attention(sources);
  job.uses_liger = train.flag("liger_fused_linear_cross_entropy");
  job.adds_balancing_loss = train.section("model_config").flag("output_router_logits");
  // Axolotl depends on flash-linear-attention since 0.15.
  job.uses_linear_attention_kernels =
      sources.model->delta_rule() != nullptr && sources.hardware.device.platform == Platform::cuda &&
      (sources.stack.behaviour.has_linear_attention_kernels ||
       (since(sources, {0, 15}) && !sources.stack.missing.contains("flash-linear-attention")));
  read_checkpointing(sources, job);
  read_batches(sources, job);
  job.sequence = read_context_parallelism(sources, job);
  read_course(sources, job);
  // core/builders/rl.py leaves the choice to transformers' trainer.py, Trainer._wrap_model.
  job.parallelism = read_ddp(train, false);
  if (train.is_active("rl")) job.parallelism = DataParallel{.finds_unused = adapts || !job.checkpoints};
  return job;
}

Document schedule_arguments(const Sources& sources) {
  const Fields train(sources.train);
  Document arguments(Json::object(), sources.train.source());
  for (const char* key : {"seed", "max_steps", "group_by_length", "dataloader_drop_last", "accelerator_config",
                          "eval_steps", "save_steps", "resume_from_checkpoint"}) {
    if (train.has(key)) arguments.set(key, sources.train.root().at(key));
  }
  const double epochs = train.number("num_epochs", 1, 0, 1e6);
  arguments.set("num_train_epochs", epochs);
  for (const auto& [per_epoch, key] : {std::pair{"evals_per_epoch", "eval_steps"}, {"saves_per_epoch", "save_steps"}}) {
    const double in_run = epochs * train.number(per_epoch, 0, 0, kMostEvents);
    if (in_run > 1) arguments.set(key, 1 / in_run);
  }
  const std::string evaluation = eval_strategy(sources);
  const bool lacks_steps = evaluation == "steps" && !Fields(arguments).has("eval_steps");
  arguments.set("eval_strategy", lacks_steps ? "epoch" : evaluation);
  arguments.set("eval_on_start", evaluation != "no" && train.flag("eval_on_start", since(sources, {0, 10})));
  arguments.set("save_strategy", Fields(arguments).has("save_steps") ? "steps" : train.text("save_strategy", "epoch"));
  return arguments;
}

}  // namespace memplan::axolotl
