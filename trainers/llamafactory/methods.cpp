#include "trainers/llamafactory/methods.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

// train/trainer_utils.py, _create_galore_optimizer and _create_apollo_optimizer.
void read_projection(const Fields& train, const std::string& name, Scenario& scenario) {
  Job& job = scenario.job;
  const bool is_apollo = name == "apollo";
  train.choice(name + "_proj_type", {"std"});
  Projection projection{.rank = train.count(name + "_rank", 16, {1, kLargestRank}),
                        .targets = train.list(name + "_target", "all"),
                        .comes_from_svd = !is_apollo || train.choice("apollo_proj", {"random", "svd"}) == "svd",
                        .scales_gradient = is_apollo,
                        .steps_in_backward = train.flag(name + "_layerwise")};
  if (projection.targets == std::vector<std::string>{"all"}) projection.targets.clear();
  if (job.tuning == Tuning::lora) train.fail("use_" + name, "LLaMA-Factory refuses it with LoRA");
  if (projection.steps_in_backward && (scenario.cluster.ranks > 1 || job.accumulation > 1)) {
    train.fail(name + "_layerwise", "LLaMA-Factory takes it only on one device, with gradient_accumulation_steps: 1");
  }
  job.projection = projection;
  if (job.optimizer == OptimizerKind::adafactor && !is_apollo) {
    train.fail("optim", "GaLore is not modelled on Adafactor");
  }
  const bool is_8_bit = job.optimizer == OptimizerKind::adamw_8bit || job.optimizer == OptimizerKind::paged_adamw_8bit;
  if (job.optimizer == OptimizerKind::adamw || (is_8_bit && !is_apollo)) return;
  job.optimizer = OptimizerKind::adamw;
  scenario.hazards.push_back(
      {kOptimizerHazard, fmt::format("with use_{}, LLaMA-Factory stops at this optim, even where "
                                     "it is the default; set optim: adamw_torch",
                                     name)});
}

void read_optimizer(const Fields& train, Scenario& scenario) {
  const char* chosen = nullptr;
  for (const char* key : {"use_galore", "use_apollo", "use_muon"}) {
    if (!train.flag(key)) continue;
    if (chosen != nullptr) train.fail(key, fmt::format("it does not go together with {}; keep one", chosen));
    if (!scenario.job.data_parallel()) {
      train.fail(key, "it needs whole matrices, so leave out DeepSpeed, FSDP and Megatron");
    }
    if (scenario.job.resumes) train.fail(key, "resuming with this optimizer is not modelled");
    chosen = key;
  }
  if (train.flag("use_muon")) {
    if (scenario.job.lora.has_own_rates) train.fail("use_muon", "LoRA+ takes its place; keep one");
    scenario.job.optimizer = OptimizerKind::muon;
  } else if (chosen != nullptr) {
    read_projection(train, train.flag("use_galore") ? "galore" : "apollo", scenario);
  }
}

// train/sft/trainer.py, CustomSeq2SeqTrainer.__init__. The other stages do not look at these.
void read_loss(const Fields& train, Scenario& scenario) {
  Job& job = scenario.job;
  const bool is_anchored = train.flag("use_asft_loss");
  if (!job.is<Supervised>() || !(is_anchored || train.flag("use_dft_loss") || train.flag("use_eaft_loss"))) return;
  if (is_anchored &&
      (train.flag("use_dft_loss") || train.flag("use_eaft_loss") || job.tuning == Tuning::lora || job.uses_liger)) {
    train.fail("use_asft_loss",
               "it needs a reference model and its own logits, so leave out LoRA, Liger and other losses");
  }
  scenario.model.liger.loss = false;  // The model gets no labels, and so makes its logits.
  job.recipe.loss = is_anchored ? Loss(AnchoredLoss()) : TokenLosses{.copies_labelled = !train.flag("use_dft_loss")};
}

// model/model_utils/embedding.py, resize_embedding_layer. The tokenizer is taken to fill the embedding's rows.
void add_tokens(const Fields& train, Scenario& scenario) {
  Count added = 0;
  for (const char* key : {"add_tokens", "add_special_tokens", "new_special_tokens"}) {
    added += std::ssize(train.list(key));
  }
  if (added == 0 && !train.flag("resize_vocab")) return;
  Job& job = scenario.job;
  ModelSpec& model = scenario.model;
  if (model.quantization.packs()) {
    train.fail("resize_vocab", "LLaMA-Factory does not resize a quantized model's vocabulary");
  }
  if (model.layer_embeddings.width > 0 || job.fsdp()) {
    train.fail("resize_vocab", "not modelled under FSDP, or with embeddings for each layer");
  }
  job.resizes_embeddings = added > 0;
  if (added > 0) model.vocabulary = round_up(model.vocabulary + added, 64);
  if (scenario.reference) scenario.reference->vocabulary = std::max(scenario.reference->vocabulary, model.vocabulary);
  // model/adapter.py, _setup_lora_tuning.
  if (job.tuning == Tuning::lora && !train.has("additional_target") && !train.has("adapter_name_or_path")) {
    job.lora.whole_modules = {model.names.embedding, model.names.head};
  }
}

void read_pissa(const Fields& train, Scenario& scenario) {
  Job& job = scenario.job;
  if (!train.flag("pissa_init")) return;
  if (job.tuning != Tuning::lora || scenario.model.quantization.packs() || job.zero_stage() == 3 ||
      job.reference != Reference::none) {
    train.fail("pissa_init", "LLaMA-Factory takes it only for LoRA without quantization, ZeRO-3 or a reference model");
  }
  job.lora.start =
      train.count("pissa_iter", 16, {-1, 1 << 20}) == -1 ? Lora::Start::from_svd : Lora::Start::from_fast_svd;
}

// train/fp8_utils.py, configure_fp8_environment, only sets a variable, which transformers 5's Trainer overrides.
void read_fp8(const Fields& train, Scenario& scenario) {
  if (!train.flag("fp8")) return;
  if (train.text("fp8_backend") == "te" || !scenario.stack.is_at_least("transformers", {5}) ||
      scenario.model.quantization.packs()) {
    train.fail("fp8", "FP8 training is not modelled");
  }
  scenario.warnings.push_back(
      {"fp8_inactive", "with transformers 5, fp8: true does not reach accelerate, so the job runs without FP8"});
}

// hparams/parser.py, get_train_args, and train/sft/workflow.py, run_sft.
void read_evaluation(const Fields& train, Scenario& scenario) {
  Job& job = scenario.job;
  if (train.flag("compute_accuracy")) scenario.stack.behaviour.evaluation_skips_logits = false;
  if (!train.flag("predict_with_generate")) {
    if (train.flag("do_predict")) train.fail("do_predict", "modelled only with predict_with_generate: true");
    return;
  }
  if (!job.is<Supervised>() || job.zero_stage() == 3 || train.flag("compute_accuracy")) {
    train.fail("predict_with_generate", "LLaMA-Factory takes it only for sft, without ZeRO-3 or compute_accuracy");
  }
  if (job.fsdp()) train.fail("predict_with_generate", "not modelled under FSDP");
  for (const char* key : {"num_beams", "eval_num_beams", "generation_num_beams"}) train.choice(key, {"1"});
  if (train.flag("do_predict")) job.eval_batch = train.count("per_device_eval_batch_size", 8, {1, kLargestBatch});
  // An evaluation between steps goes on to generation_max_length, and the one after training by max_new_tokens.
  job.generated_tokens = std::max(train.count("max_new_tokens", 1024, {1, kLongestSample}),
                                  train.count("generation_max_length", 1, {1, kLongestSample}) - job.cutoff);
}

}  // namespace

void apply_methods(const Fields& train, Scenario& scenario) {
  if (scenario.job.megatron()) {
    for (const char* key :
         {"use_galore", "use_apollo", "use_muon", "use_dft_loss", "use_asft_loss", "use_eaft_loss", "resize_vocab",
          "add_tokens", "add_special_tokens", "predict_with_generate", "do_predict", "fp8"}) {
      if (train.is_active(key)) train.fail(key, "not modelled under Megatron");
    }
    return;
  }
  add_tokens(train, scenario);
  if (scenario.job.is<Chat>()) return;
  read_optimizer(train, scenario);
  read_loss(train, scenario);
  read_pissa(train, scenario);
  read_fp8(train, scenario);
  read_evaluation(train, scenario);
}

std::vector<std::string> packages_of_methods(const Fields& train) {
  std::vector<std::string> packages;
  if (train.flag("use_galore")) packages.emplace_back("galore-torch");
  if (train.flag("use_apollo")) packages.emplace_back("apollo-torch");
  if (train.flag("use_unsloth")) packages.emplace_back("unsloth");
  if (train.flag("predict_with_generate")) packages.insert(packages.end(), {"jieba", "nltk", "rouge-chinese"});
  return packages;
}

}  // namespace memplan::llamafactory
