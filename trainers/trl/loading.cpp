#include "trainers/trl/loading.hpp"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "support/fields.hpp"
#include "trainers/common/families.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/common/trl_losses.hpp"
#include "trainers/trl/release.hpp"

namespace memplan::trl {
namespace {

constexpr std::array kLoadingKeys = {"dtype",        "attn_implementation",  "load_in_4bit",
                                     "load_in_8bit", "use_bnb_nested_quant", "bnb_4bit_quant_storage"};

Document with_init_kwargs(const Fields& train, Document arguments) {
  constexpr const char* kKey = "model_init_kwargs";
  if (!train.has(kKey)) return arguments;
  const Document section = train.is_section(kKey) ? train.section_as_document(kKey)
                                                  : Document::parse_json(train.text(kKey), train.describe(kKey));
  for (const auto& [key, value] : section.root().items()) {
    if (key == "dtype" || key == "torch_dtype" || key == "attn_implementation") {
      arguments.set(key == "torch_dtype" ? "dtype" : key, value);
    } else if (key != "revision" && key != "use_cache") {
      Fields(section).fail(key, "of model_init_kwargs, only dtype and attn_implementation are modelled");
    }
  }
  return arguments;
}

DType dtype_named_in(const Document& document, const ModelSpec& model) {
  return choose<DType>(
      Fields(document), "dtype",
      {{"auto", model.dtype}, {"bfloat16", DType::bf16}, {"float16", DType::fp16}, {"float32", DType::fp32}});
}

// A script that passes `dtype=None` on overwrites the one in config.json. transformers 4 then loads float32, or float16
// beside quantized weights, and transformers 5 whatever the weights' files hold.
DType loaded_dtype(const Sources& sources, const Document& arguments, bool is_quantized, Warnings& warnings) {
  const Release release(sources);
  const ModelSpec& model = *sources.model;
  const Fields given(arguments);
  if (given.has("dtype")) return dtype_named_in(arguments, model);
  const bool has_default = release.defaults_to_float32() && !given.mentions("dtype") &&
                           (release.passes_model_keys() || release.is("reward"));
  const bool follows_weights = !has_default && sources.stack.behaviour.keeps_checkpoint_dtype_by_default;
  if (is_quantized && !has_default && !follows_weights) return DType::fp16;
  if (follows_weights && !release.passes_model_keys()) return model.dtype;
  if (follows_weights && sources.others.contains(kWeights)) return dtype_named_in(sources.others.at(kWeights), model);
  if (model.dtype == DType::fp32 || (follows_weights && model.source == "catalog")) return model.dtype;
  const std::string cause =
      follows_weights ? "the weights are loaded as their files have them; those are not here, and float32 is assumed"
                      : "the weights are loaded as float32";
  warnings.push_back({"weights_in_float32",
                      release.passes_model_keys()
                          ? fmt::format("dtype is not set, so {}; dtype: {} needs half the memory", cause,
                                        model.dtype == DType::bf16 ? "bfloat16" : "float16")
                          : fmt::format("this release's `trl {}` names no dtype, so {}", release.command, cause)});
  return DType::fp32;
}

// trainer/utils.py, get_quantization_config. bitsandbytes computes in float32 where no dtype is named.
Quantization read_bitsandbytes(const Fields& given) {
  using enum Quantization::Method;
  if (given.flag("load_in_8bit")) {
    if (given.flag("load_in_4bit")) given.fail("load_in_4bit", "TRL refuses it together with load_in_8bit; keep one");
    return {.method = bnb8, .bits = 8};
  }
  if (!given.flag("load_in_4bit")) return {};
  if (given.is_auto("dtype")) {
    given.fail("dtype", "TRL hands it to bitsandbytes, which has no such type; write bfloat16");
  }
  return {.method = bnb4, .bits = 4, .quantizes_scales = given.flag("use_bnb_nested_quant")};
}

void warn_of_dropped_keys(const Sources& sources, Warnings& warnings) {
  const Fields train(sources.train);
  for (const char* key : kLoadingKeys) {
    if (Release(sources).passes_model_keys() || !train.is_active(key)) continue;
    warnings.push_back({"trl_drops_key", fmt::format("`trl {}` {} loads the model without {}; TRL 1.8 passes it on",
                                                     sources.command, sources.stack.versions.at("trl"), key)});
  }
}

// transformers/integrations/liger.py, apply_liger_kernel. The fused loss runs only where the model computes its own.
void apply_liger(const Sources& sources, Scenario& scenario) {
  const Job& job = scenario.job;
  ModelSpec& model = scenario.model;
  const Release release(sources);
  if (job.uses_liger) model.liger = scenario.stack.behaviour.liger;
  model.liger.patches_built_model = release.since({0, 16}) || !Fields(sources.train).flag("use_liger");
  model.liger.loss &= job.is<Supervised>() && !release.has_tiled_head();
  // trainer/sft_trainer.py, SFTTrainer.compute_loss, itself tells Liger to skip an evaluation's logits.
  scenario.stack.behaviour.evaluation_skips_logits |= job.is<Supervised>() && release.since({0, 29});
}

}  // namespace

const char* storage_key(const Sources& sources) {
  return Release(sources).since({0, 26}) ? "bnb_4bit_quant_storage" : "dtype";
}

Document loading_arguments(const Sources& sources) {
  const Release release(sources);
  const Fields train(sources.train);
  Document arguments(Json::object(), sources.train.source());
  for (const char* key : kLoadingKeys) {
    if (release.passes_model_keys() && train.mentions(key)) arguments.set(key, sources.train.root().at(key));
  }
  if (train.flag("use_flash_attention_2")) arguments.set("attn_implementation", "flash_attention_2");
  return release.passes_init_kwargs() ? with_init_kwargs(train, arguments) : arguments;
}

void load_models(const Sources& sources, Scenario& scenario) {
  const Release release(sources);
  const Document arguments = loading_arguments(sources);
  const Fields given(arguments);
  Job& job = scenario.job;
  ModelSpec& model = scenario.model;
  warn_of_dropped_keys(sources, scenario.warnings);
  if (const Quantization asked = read_bitsandbytes(given); asked.packs()) {
    if (model.quantization.method != Quantization::Method::none) {
      given.fail(asked.bits == 4 ? "load_in_4bit" : "load_in_8bit",
                 model.name + " is quantized already; name its unquantized checkpoint");
    }
    model.quantization = asked;
    model.quantization.packs_into_bytes = given.text(storage_key(sources), "uint8") == "uint8";
  }
  model.dtype = loaded_dtype(sources, arguments, model.quantization.packs(), scenario.warnings);
  const bool is_four_bit = model.quantization.method == Quantization::Method::bnb4;
  model.quantization.compute_dtype = is_four_bit && !given.has("dtype") ? DType::fp32 : model.dtype;
  if (job.is<RewardModelling>()) {
    require_classifier(model);
    give_score_head(model, release.reward_outputs());
  }
  if (job.reference == Reference::copy) scenario.reference = model;
  if (scenario.reference && release.loads_reference_apart()) {
    const Document own = with_init_kwargs(Fields(sources.train), Document(Json::object(), sources.train.source()));
    scenario.reference->dtype = Fields(own).has("dtype") ? dtype_named_in(own, *sources.model) : DType::fp32;
  }
  apply_liger(sources, scenario);
  const bool is_one_process = sources.hardware.ranks == 1 && !job.deepspeed();
  // The trainers' `__init__` drops `device_map: auto` under DDP. An FSDP job looks like one until its accelerator is
  // made, which is after the policy loads and before the reference does.
  const bool is_mapped = is_one_process || (job.fsdp() && !release.since({0, 27}));
  job.recipe.loads_on_host = !release.maps_to_device() || !is_mapped;
  job.recipe.reference_loads_on_device = release.maps_to_device() && sources.stack.is_at_least("transformers", {5});
  // Before, it turned checkpointing on ahead of PEFT (models/utils.py, prepare_peft_model).
  job.recipe.embeddings_require_gradients = job.tuning == Tuning::lora && job.checkpoints && !release.since({0, 26});
  if (job.tuning == Tuning::lora) prepare_like_trl(release.version, model.quantization, job);
}

}  // namespace memplan::trl
