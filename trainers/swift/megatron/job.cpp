#include "trainers/swift/megatron/job.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "trainers/common/training_arguments.hpp"
#include "trainers/swift/job.hpp"
#include "trainers/swift/megatron/defaults.hpp"
#include "trainers/swift/megatron/layout.hpp"

namespace memplan::swift::megatron {
namespace {

// arguments/base_args/model_args.py, ModelArguments._init_mixed_precision, trains a float32 model in float16.
DType read_precision(const Sources& sources) {
  const Fields train(sources.train);
  const ModelSpec& model = *sources.model;
  // A checkpoint of Megatron's is in 16 bits, whatever its folder's name suggests.
  const DType stored = model.source == "catalog" && model.dtype == DType::fp32 ? DType::bf16 : model.dtype;
  const auto loaded =
      choose<DType>(train, "torch_dtype",
                    {{"auto", stored}, {"bfloat16", DType::bf16}, {"float16", DType::fp16}, {"float32", DType::fp32}});
  const bool is_bf16 = train.flag("bf16", loaded == DType::bf16);
  const bool is_fp16 = train.flag("fp16", loaded != DType::bf16);
  if (is_bf16 && is_fp16) {
    train.fail(train.has("fp16") ? "fp16" : "bf16",
               "the model's dtype turns the other precision on too, which Megatron refuses; set torch_dtype instead");
  }
  if (!is_bf16 && !is_fp16) train.fail(train.has("fp16") ? "fp16" : "bf16", "Megatron in float32 is not modelled");
  return is_bf16 ? DType::bf16 : DType::fp16;
}

// MegatronArguments._init_distributed. An evaluation has the batches of training.
void read_batches(const Sources& sources, const ParallelLayout& layout, Job& job) {
  const Fields train(sources.train);
  job.batch = train.count("micro_batch_size", 1, {1, kLargestBatch});
  const Count global = train.count("global_batch_size", kDefaultGlobalBatch, {1, Count{1} << 40});
  const Count replicas = sources.hardware.ranks / layout.model_ranks();
  job.accumulation = layout.pipeline;  // so that a layout that does not divide the ranks is refused for that
  if (sources.hardware.ranks % layout.model_ranks() == 0) {
    if (global % (job.batch * replicas) != 0) {
      train.fail("global_batch_size",
                 fmt::format("{} is not a multiple of micro_batch_size × the {} data-parallel ranks, which is {}",
                             global, replicas, job.batch * replicas));
    }
    job.accumulation = global / (job.batch * replicas);
  }
  const bool has_split =
      train.number("split_dataset_ratio", Release(sources.stack).splits_by_default() ? 0.01 : 0, 0, 1) > 0;
  if ((has_split || train.is_active("val_dataset") || train.is_active("cached_val_dataset")) &&
      train.count("eval_iters", -1, {.least = -1}) != 0) {
    job.eval_batch = job.batch;
  }
}

// MegatronBaseArguments.__post_init__, and utils/utils.py, get_padding_to. Under context parallelism,
// Template._handle_megatron_cp pads each sample too.
void read_rows(const Sources& sources, Megatron& megatron, Job& job) {
  const Fields train(sources.train);
  const Defaults defaults(sources.stack);
  const ParallelLayout& layout = megatron.layout;
  job.packs = train.flag("packing");
  job.cutoff = read_cutoff(sources);
  if (train.count("seq_length", job.cutoff) > job.cutoff) train.fail("seq_length", "must not be above max_length");
  job.is_padding_free = job.packs || train.flag("padding_free", defaults.drops_padding());
  if (job.is_padding_free && train.flag("group_by_length")) {
    train.fail("group_by_length", "ms-swift refuses it in a padding-free batch; set padding_free to false");
  }
  megatron.makes_square_mask = !job.is_padding_free && defaults.drops_padding();
  job.recipe.padding_multiple = std::lcm((layout.splits_sequence ? layout.tensor : 1) * layout.context,
                                         layout.context > 1 ? 2 * layout.context : 1);
}

bool names_routers(const std::string& target) { return target == "all-router" || target == "router"; }

// utils/utils.py, get_target_modules and get_modules_to_save.
Lora read_lora(const Fields& train, const ModelSpec& model) {
  constexpr std::array<std::string_view, 11> kLayers = {
      "linear_qkv",    "linear_proj",        "linear_fc1",       "linear_fc2",          "in_proj",          "out_proj",
      "linear_q_proj", "linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj"};
  Lora lora{.rank = train.count("lora_rank", 8, {1, kLargestRank}),
            .dropout = train.number("lora_dropout", 0.05, 0, 1),
            .targets = train.list("target_modules", "all-linear")};
  train.choice("lora_bias", {"none"});
  for (const std::string& name : lora.targets) {
    if (name == "all-linear" || names_routers(name) || std::ranges::count(kLayers, name) > 0) continue;
    train.fail("target_modules",
               fmt::format("an adapter on {} is not modelled; use all-linear, all-router, or some of {}", name,
                           fmt::join(kLayers, ", ")));
  }
  if (std::ranges::count(lora.targets, "all-linear") > 0) lora.targets.clear();
  for (const std::string& name : train.list("modules_to_save")) {
    const bool is_embedding = name == "word_embeddings" || name == "all-embedding";
    if (!is_embedding && name != "output_layer") {
      train.fail("modules_to_save", "a copy of " + name + " is not modelled; word_embeddings and output_layer are");
    }
    lora.whole_modules.emplace_back(is_embedding ? model.names.embedding : model.names.head);
  }
  return lora;
}

void read_tuning(const Sources& sources, Megatron& megatron, Job& job) {
  const Fields train(sources.train);
  const ModelSpec& model = *sources.model;
  const Defaults defaults(sources.stack);
  train.choice("tuner_backend", {"peft"});
  const std::string type = train.choice("tuner_type", {"full", "lora", "lora_llm"});
  job.tuning = defaults.has_lora() && (type != "full" || train.has("mcore_adapter")) ? Tuning::lora : Tuning::full;
  if (model.vision && !train.flag("language_model_only")) {
    job.frozen = {train.flag("freeze_vit", true), train.flag("freeze_aligner", true), train.flag("freeze_llm")};
    job.frozen.projector_has_deepstack = true;
  } else if (type == "lora_llm") {
    train.fail("tuner_type", "this needs a model with a vision tower; use lora");
  }
  megatron.recomputation.of_tower =
      train.flag("vit_gradient_checkpointing", !defaults.has_own_loop() || !job.frozen.tower);
  if (job.tuning != Tuning::lora) return;
  job.lora = read_lora(train, model);
  if (read_labels(sources) > 0) job.lora.whole_modules.emplace_back(model.names.head);
  megatron.adapts_routers = std::ranges::any_of(train.list("target_modules"), names_routers);
  megatron.trains_whole_tower = type == "lora_llm";
  job.frozen.language_model &= !megatron.trains_whole_tower;
  const bool adapts_experts =
      job.lora.targets.empty() ||
      std::ranges::any_of(job.lora.targets, [](const std::string& name) { return name.starts_with("linear_fc"); });
  if (model.experts() && adapts_experts && megatron.layout.expert_tensor > 1) {
    train.fail("expert_tensor_parallel_size", "LoRA on the experts needs it to be 1");
  }
}

// Before ms-swift 4, a fusion has a key that turns it off.
FusedKernels read_kernels(const Sources& sources) {
  const Fields train(sources.train);
  const ModelSpec& model = *sources.model;
  const Defaults defaults(sources.stack);
  train.choice("attention_backend", {"flash", "auto", "fused", "flash_2", "flash_3", "flash_4"});
  train.choice("vit_attn_impl", {"flash_attention_2", "flash_attention_3", "flash_attn"});
  train.choice("transformer_impl", {"transformer_engine"});
  train.choice("moe_router_dtype", {"fp32", "none"});
  const bool prefers_engines = defaults.takes_engines_loss() && sources.hardware.device.platform == Platform::cuda;
  const bool is_engines = train.has("cross_entropy_fusion_impl")
                              ? train.choice("cross_entropy_fusion_impl", {"native", "te"}) == "te"
                              : prefers_engines;
  // Samples differ in length, for which Megatron refuses the all-gather dispatcher.
  train.choice("moe_token_dispatcher_type", {"alltoall"});
  return {.norms = true,
          .rotary = train.flag("apply_rope_fusion", defaults.fuses_rotary()) && !train.flag("no_rope_fusion") &&
                    model.rotary.axes == 1 && !model.has_latent_attention(),
          .swiglu = train.flag("bias_activation_fusion", true) && !train.flag("no_bias_swiglu_fusion"),
          .experts = true,
          .is_megatrons = true,
          .context_swaps_heads = train.choice("cp_comm_type", {"p2p", "a2a"}) == "a2a",
          .runs_experts_in_turn = !train.flag("moe_grouped_gemm", defaults.groups_experts()),
          .loss = megatron_loss_kind(train.flag("cross_entropy_loss_fusion", defaults.fuses_loss()), is_engines)};
}

void read_recomputation(const MegatronKeys& keys, const Fields& train, Megatron& megatron, Job& job) {
  read_megatron_recomputation(keys, "selective", megatron, job);
  megatron.recomputation.of_experts |= train.flag("moe_layer_recompute");
  for (const char* key : {"recompute_method", "recompute_num_layers"}) {
    if (job.checkpoints && !train.has(key)) {
      train.fail(key,
                 "recompute_granularity: full needs it; recompute_method: uniform with recompute_num_layers: 1 "
                 "saves the most memory");
    }
    if (train.text("recompute_granularity", "selective") == "selective" && train.has(key)) {
      train.fail(key, "selective recomputation refuses it; set recompute_granularity to full");
    }
  }
}

// Megatron-Core's optimizer/optimizer_config.py, OptimizerConfig.__post_init__, and MegatronArguments._map_dtype.
void read_optimizer(const Fields& train, DType weights, Megatron& megatron) {
  train.choice("optimizer", {"adam"});
  AdamState& adam = megatron.adam;
  adam.is_precision_aware = train.flag("use_precision_aware_optimizer");
  megatron.shards_optimizer = train.flag("use_distributed_optimizer", true);
  if (adam.is_precision_aware && !megatron.shards_optimizer) {
    train.fail("use_precision_aware_optimizer", "Megatron needs use_distributed_optimizer for it");
  }
  const auto dtype_of = [&](const char* key) {
    const auto dtype = choose<DType>(
        train, key, {{"fp32", DType::fp32}, {"bf16", DType::bf16}, {"fp16", DType::fp16}, {"fp8", DType::int8}});
    if (dtype != DType::fp32 && !adam.is_precision_aware) {
      train.fail(key, "Megatron needs use_precision_aware_optimizer for it");
    }
    return dtype;
  };
  adam.master = dtype_of("main_params_dtype");
  adam.first_moment = dtype_of("exp_avg_dtype");
  adam.second_moment = dtype_of("exp_avg_sq_dtype");
  megatron.has_fp32_gradients = (dtype_of("main_grads_dtype") == DType::fp32 && weights == DType::bf16) ||
                                train.flag("accumulate_allreduce_grads_in_fp32");
  // The optimizer that offloads keeps all of its state in fp32.
  if (train.flag("optimizer_cpu_offload")) {
    adam = {adam.is_precision_aware, train.number("optimizer_offload_fraction", 1, 0, 1)};
  }
  megatron.overlaps_gradients = train.flag("overlap_grad_reduce");
  megatron.overlaps_weights = train.flag("overlap_param_gather");
  megatron.fuses_accumulation =
      train.flag("gradient_accumulation_fusion", true) && !train.flag("no_gradient_accumulation_fusion");
}

// trainers/base.py, BaseMegatronTrainer._load_checkpoint and save_checkpoint.
void read_checkpoints(const Sources& sources, Megatron& megatron, Job& job) {
  const Fields train(sources.train);
  const Defaults defaults(sources.stack);
  job.resumes = !train.flag("finetune", defaults.starts_afresh()) && !train.flag("no_load_optim") &&
                (train.has("mcore_model") || train.has("mcore_adapter"));
  job.saves_optimizer = !train.flag("no_save_optim");
  megatron.gathers_state_to_save = false;
  megatron.exports_weights = train.flag("save_safetensors", defaults.exports_weights()) &&
                             (job.tuning == Tuning::full || train.flag("merge_lora", true));
}

}  // namespace

Job read_job(const Sources& sources, Warnings& warnings) {
  const Fields train(sources.train);
  const Defaults defaults(sources.stack);
  const MegatronKeys keys([&](const char* /*key*/) -> const Fields& { return train; });
  Job job{.half_precision = read_precision(sources), .attention = Attention::flash};
  job.objective = sources.command.ends_with("pt") ? Objective(Pretraining()) : Supervised();
  job.uses_linear_attention_kernels = sources.model->delta_rule() != nullptr;

  Megatron megatron{.layout = read_layout(keys, sources),
                    .cuts_experts_by_default = false,  // A plan says so, in the releases whose default it is not.
                    .offers_offload = defaults.has_offload(),
                    .empties_cache_after_setup = defaults.has_own_loop()};
  megatron.kernels = read_kernels(sources);
  read_batches(sources, megatron.layout, job);
  refuse_megatron_layout(keys, sources, megatron, job.accumulation);
  read_rows(sources, megatron, job);
  read_tuning(sources, megatron, job);
  read_recomputation(keys, train, megatron, job);
  read_optimizer(train, *job.half_precision, megatron);
  read_checkpoints(sources, megatron, job);
  read_experts_load(keys, sources, megatron, warnings);
  job.parallelism = megatron;
  return job;
}

}  // namespace memplan::swift::megatron
