#include "trainers/common/scenario.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "trainers/common/deepspeed.hpp"
#include "trainers/common/fsdp.hpp"
#include "trainers/common/version_hazards.hpp"

namespace memplan {
namespace {

// transformers' integrations/liger.py, apply_liger_kernel, hands the section to Liger as its arguments.
void leave_out_liger_kernels(const Fields& train, LigerParts& liger) {
  constexpr const char* kKey = "liger_kernel_config";
  if (!train.flag("use_liger_kernel") || !train.is_active(kKey)) return;
  const Document section = train.is_section(kKey) ? train.section_as_document(kKey)
                                                  : Document::parse_json(train.text(kKey), train.describe(kKey));
  const Fields wanted(section);
  if (wanted.flag("cross_entropy") || !wanted.flag("fused_linear_cross_entropy", true)) {
    train.fail(kKey, "Liger is modelled only with its fused linear cross-entropy");
  }
  liger.rotary &= wanted.flag("rope", true);
  liger.tower_rotary &= wanted.flag("rope", true);
  liger.norms &= wanted.flag("rms_norm", true);
  liger.layer_norms &= wanted.flag("layer_norm", true);
  liger.mlp &= wanted.flag("swiglu", true) && wanted.flag("geglu", true);
}

}  // namespace

Scenario scenario_of(const Sources& sources) {
  Scenario scenario{.trainer = sources.trainer,
                    .config = sources.train.source(),
                    .model = *sources.model,
                    .cluster = sources.hardware,
                    .stack = sources.stack,
                    .tokens = sources.tokens,
                    .warnings = sources.warnings};
  // Older Liger misses some families' class of norm, but finds the norms of the built model that the Trainer hands it.
  if (Fields(sources.train).flag("use_liger_kernel") && scenario.model.family->versions.liger_adds_norms_in) {
    scenario.stack.behaviour.liger.norms = true;
  }
  leave_out_liger_kernels(Fields(sources.train), scenario.stack.behaviour.liger);
  scenario.schedule.evaluates_first = Fields(sources.train).flag("eval_on_start");
  return scenario;
}

void read_deepspeed_or_fsdp(const Sources& sources, Scenario& scenario) {
  Job& job = scenario.job;
  if (sources.deepspeed) {
    if (job.megatron()) {
      throw InputError(sources.deepspeed->source() + ": DeepSpeed does not go together with Megatron; keep one");
    }
    job.parallelism = read_deepspeed(*sources.deepspeed, job, *sources.model, sources.hardware.ranks,
                                     sources.stack.behaviour, scenario.warnings);
  }
  if (const std::optional<Fsdp> fsdp = read_fsdp(sources, scenario.warnings)) {
    if (!job.data_parallel()) throw InputError("FSDP does not go together with DeepSpeed or Megatron; keep one");
    job.parallelism = *fsdp;
  }
}

std::vector<std::string> defaulted_keys(const Fields& train, const Job& job, std::vector<std::string> own) {
  if (!job.is<Chat>()) {
    own.insert(own.end(), {"per_device_train_batch_size", "gradient_accumulation_steps"});
    if (job.eval_batch) own.emplace_back("per_device_eval_batch_size");
    if (!train.has("fp16") && !train.has("pure_bf16")) own.emplace_back("bf16");
    if (!job.megatron()) own.emplace_back("optim");
  }
  std::erase_if(own, [&](const std::string& key) { return train.has(key); });
  return own;
}

void warn_of_stacked_experts(Scenario& scenario) {
  const ModelSpec& model = scenario.model;
  const Job& job = scenario.job;
  if (!scenario.stacks_experts()) return;
  const bool has_older_form = !model.stacks_experts(false) && model.first_release < Version{5};
  const std::string older = has_older_form ? "; --stack transformers=4.57.1 has them as linear layers" : "";
  const auto names_experts = [](const std::string& name) {
    return name == "gate_proj" || name == "up_proj" || name == "down_proj";
  };
  if (job.tuning == Tuning::lora && !adapted_parameters_of(scenario).any() &&
      (job.lora.targets.empty() || std::ranges::any_of(job.lora.targets, names_experts))) {
    scenario.warnings.push_back(
        {"experts_not_adapted",
         fmt::format(
             "LoRA leaves the experts out, since this transformers stacks them in tensors that {} does not reach{}",
             scenario.key_of(Setting::lora_targets), older)});
  }
  if (model.quantization.is_bitsandbytes()) {
    scenario.warnings.push_back(
        {"experts_not_quantized",
         fmt::format("{} saves little, since the experts are stacked in tensors that stay in 16 bits{}",
                     scenario.key_of(Setting::quantization), older)});
  }
}

}  // namespace memplan
