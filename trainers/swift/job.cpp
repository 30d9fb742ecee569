#include "trainers/swift/job.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/fields.hpp"
#include "support/text.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/swift/families.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

Objective read_objective(const Sources& sources) {
  if (sources.command != "rlhf") return sources.command == "pt" ? Objective(Pretraining()) : Supervised();
  return choose<Objective>(Fields(sources.train), "rlhf_type",
                           {{"dpo", Dpo()}, {"kto", Kto()}, {"rm", RewardModelling()}});
}

// Unlike a config's other readers, ms-swift does not split a text at its commas.
std::vector<std::string> read_modules(const Fields& train, const char* key, const ModelSpec& model) {
  const std::vector<std::string> names = train.list(key);
  const auto has_comma = [](const std::string& name) { return name.find(',') != std::string::npos; };
  if (std::ranges::any_of(names, has_comma) || (names.size() > 1 && !train.is_list(key))) {
    train.fail(key, "ms-swift takes this for one name; write a list, or put spaces between the names of a flag");
  }
  std::vector<std::string> modules;
  for (const std::string& name : names) {
    if (name == "all-norm") train.fail(key, "all-norm is not modelled; name the norms");
    modules.push_back(name == "all-embedding" ? std::string(model.names.embedding) : name);
  }
  return modules;
}

// pipelines/train/tuner.py, _drop_mamba_incompatible_targets.
void drop_mamba_output(std::vector<std::string>& targets) {
  if (targets.empty() || std::erase(targets, kAllLinear) > 0) {
    targets.insert(targets.end(), {"in_proj", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"});
  }
  if (targets.size() > 1) std::erase(targets, "out_proj");  // Alone it leaves nothing to adapt, which fails too.
}

// pipelines/train/tuner.py, prepare_adapter.
Lora read_lora(const Fields& train, const ModelSpec& model) {
  train.choice("tuner_backend", {"peft", "unsloth"});
  train.choice("lora_bias", {"none"});
  const std::string start = lowercase(train.text("init_weights", "true"));
  if (start != "true" && start != "false" && start != "gaussian" && !start.starts_with("pissa")) {
    train.fail("init_weights", "only true, false, gaussian and pissa are modelled");
  }
  Lora lora{.rank = train.count("lora_rank", 8, {1, kLargestRank}),
            .dropout = train.number("lora_dropout", 0.05, 0, 1),
            .targets = read_modules(train, "target_modules", model),
            .whole_modules = read_modules(train, "modules_to_save", model),
            .has_own_rates = train.is_active("lorap_lr_ratio"),
            .is_dora = train.flag("use_dora"),
            .pattern = train.text("target_regex"),
            .parameters = train.list("target_parameters")};
  if (start.starts_with("pissa")) lora.start = start == "pissa" ? Lora::Start::from_svd : Lora::Start::from_fast_svd;
  if (!lora.pattern.empty()) lora.targets.clear();
  if (lora.targets == std::vector<std::string>{kAllLinear}) lora.targets.clear();
  if (std::ranges::count(lora.targets, kAllLinear) > 0 && (model.vision || model.experts() != nullptr)) {
    train.fail("target_modules", "other modules beside all-linear are not modelled with experts or a vision tower");
  }
  return lora;
}

// tuner_plugin/lora_llm.py, LoRALLMTuner.prepare_model, passes on only the rank.
Lora read_lora_of_decoder(const Fields& train, const ModelSpec& model) {
  if (!model.vision) train.fail("tuner_type", "it is for a model with a vision tower; use lora");
  return {.rank = train.count("lora_rank", 8, {1, kLargestRank}), .trains_tower_whole = true};
}

// utils/transformers_utils.py, freeze_parameters and activate_parameters. A listed name is the start of a parameter's.
std::vector<NamedChoice> read_choices(const Fields& train, const Job& job) {
  std::vector<NamedChoice> choices;
  for (const auto& [key, trains] : {std::pair{kFrozenNames, false}, {kTrainedNames, true}}) {
    for (const std::string& name : train.list(key)) {
      std::string start = "^";
      for (const char letter : name) start += letter == '.' ? std::string("\\.") : std::string(1, letter);
      choices.push_back({start, trains});
    }
    const std::string pattern = train.text(std::string(key) + "_regex");
    if (!pattern.empty()) choices.push_back({pattern, trains});
    // An aligner that is not frozen is listed among those that train.
    if (!trains && !choices.empty() && !job.frozen.projector) choices.push_back({"merger|multi_modal_projector", true});
  }
  return choices;
}

// arguments/tuner_args.py, _init_multimodal_full, and utils/transformers_utils.py, get_multimodal_target_regex.
// Adapters with named targets go to every part that has such a module.
FrozenParts read_frozen(const Fields& train, const Job& job) {
  const Lora& lora = job.lora;
  if (!lora.targets.empty() || !lora.pattern.empty() || lora.trains_tower_whole) {
    return {.tower = false, .projector = false};
  }
  const FrozenParts frozen{.tower = train.flag("freeze_vit", true),
                           .projector = train.flag("freeze_aligner", true),
                           .language_model = train.flag("freeze_llm"),
                           .projector_has_deepstack = true};
  if (job.tuning == Tuning::lora && !frozen.projector) {
    train.fail("freeze_aligner", "adapters on the aligner are not modelled");
  }
  return frozen;
}

// model/utils.py, AttnImpl.
Attention read_attention(const Sources& sources) {
  const Fields train(sources.train);
  const ModelSpec& model = *sources.model;
  constexpr const char* kKey = "attn_impl";
  // transformers' utils/import_utils.py, is_torch_sdpa_available.
  const bool has_sdpa = sources.stack.is_at_least("torch", {2, 1, 1});
  if (!train.has(kKey)) {
    return has_sdpa && !has_habit("eager", model) ? default_attention(sources) : Attention::eager;
  }
  if (train.text(kKey) == "sdpa" && !has_sdpa) train.fail(kKey, "transformers offers it from torch 2.1.1 on");
  const auto wanted = choose<Attention>(train, kKey,
                                        {{"sdpa", Attention::sdpa},
                                         {"eager", Attention::eager},
                                         {"flash_attn", Attention::flash},
                                         {"flash_attention_2", Attention::flash},
                                         {"flash_attention_3", Attention::flash}});
  if (!model.offers(wanted)) train.fail(kKey, fmt::format("not modelled for {} models", model.family->type));
  return wanted;
}

// arguments/sft_args.py, _check_padding_free. Packed rows are joined into one as well.
void read_packing(const Sources& sources, Job& job) {
  const Fields train(sources.train);
  job.packs = train.flag("packing");
  job.is_padding_free = train.flag("padding_free") || (job.packs && Release(sources.stack).packs_and_deals_samples());
  if (!job.is_padding_free) return;
  const char* key = job.packs ? "packing" : "padding_free";
  if (job.attention != Attention::flash) train.fail(key, "ms-swift takes it only with attn_impl: flash_attn");
  if (job.is<RewardModelling>()) train.fail(key, "ms-swift refuses it for a reward model");
  if (read_labels(sources) > 0) train.fail(key, "not modelled for a classifier");
}

}  // namespace

Count read_cutoff(const Sources& sources) {
  constexpr Range kLength{2, kLongestSample};
  const Fields train(sources.train);
  if (train.has("rope_scaling") && !train.has("max_length") && !train.has("max_model_len")) {
    train.fail("max_length", "missing, and rope_scaling changes its default; set it");
  }
  const Count longest =
      train.count("max_length", train.count("max_model_len", sources.model->context_length, kLength), kLength);
  return train.flag("packing") ? std::max(longest, train.count("packing_length", longest, kLength)) : longest;
}

// model/model_meta.py, get_model_info_meta.
Count read_labels(const Sources& sources) {
  const Fields train(sources.train);
  if (sources.command == "rlhf") return train.text("rlhf_type") == "rm" ? 1 : 0;
  const bool classifies = train.has("task_type") ? train.choice("task_type", {"causal_lm", "seq_cls"}) == "seq_cls"
                                                 : train.has("num_labels");
  return classifies ? train.required_count("num_labels", {1, 1 << 20}) : 0;
}

Job read_job(const Sources& sources, Warnings& warnings) {
  const Fields train(sources.train);
  const ModelSpec& model = *sources.model;
  Job job{.objective = read_objective(sources),
          .tuning = choose<Tuning>(train, "tuner_type",
                                   {{"lora", Tuning::lora}, {"full", Tuning::full}, {"lora_llm", Tuning::lora}})};
  if (train.text("tuner_type") == "lora_llm" && !Release(sources.stack).since({4, 0})) {
    train.fail("tuner_type", "ms-swift has this tuner from 4.0 on");
  }
  if (job.tuning == Tuning::lora) {
    job.lora = train.text("tuner_type") == "lora_llm" ? read_lora_of_decoder(train, model) : read_lora(train, model);
  }
  const bool adapts_head = has_habit("late_head_name", model) && !has_habit("late_head_name", model, &sources.stack);
  if (job.tuning == Tuning::lora && job.lora.targets.empty() && job.lora.pattern.empty() && adapts_head) {
    job.lora.targets = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"};
  }
  if (job.tuning == Tuning::lora && model.mamba() != nullptr && job.lora.pattern.empty() &&
      Release(sources.stack).since({4, 5})) {
    drop_mamba_output(job.lora.targets);
  }
  // PEFT's peft_model.py, PeftModelForSequenceClassification, trains a copy of the new head.
  if (job.tuning == Tuning::lora && read_labels(sources) > 0) job.lora.whole_modules.emplace_back("score");
  if (model.vision) job.frozen = read_frozen(train, job);
  if (job.tuning == Tuning::full) job.choices = read_choices(train, job);
  // arguments/rlhf_args.py, RLHFArguments.__post_init__.
  if (job.is<Dpo>() || job.is<Kto>()) {
    job.reference = job.tuning == Tuning::lora ? Reference::adapters_off : Reference::copy;
  }
  job.half_precision = read_half_precision(train, sources.hardware.device, false);
  job.attention = read_attention(sources);
  const bool is_passed_over = model.family->ecosystem.liger.loss && !sources.stack.behaviour.liger_knows_model;
  job.uses_liger = train.flag("use_liger_kernel") && !is_passed_over;
  job.uses_linear_attention_kernels = model.delta_rule() != nullptr &&
                                      sources.stack.behaviour.has_linear_attention_kernels &&
                                      sources.hardware.device.platform == Platform::cuda;
  job.adds_balancing_loss = train.number("router_aux_loss_coef", 0, 0, 1e9) > 0;
  job.checkpoints = train.flag("gradient_checkpointing", true);
  job.cutoff = read_cutoff(sources);
  read_packing(sources, job);
  read_batches(train, job, warnings);
  read_loop(sources, job);
  return job;
}

}  // namespace memplan::swift
