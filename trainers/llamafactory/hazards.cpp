#include "trainers/llamafactory/hazards.hpp"

#include <algorithm>

#include "support/fields.hpp"
#include "trainers/common/back_end_hazards.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/start_hazards.hpp"
#include "trainers/llamafactory/keys.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {
namespace {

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

}  // namespace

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

  // Liger's transformers/monkey_patch.py, apply_liger_kernel_to_qwen3_5.
  if (model.liger.cross_entropy && model.delta_rule() != nullptr && model.vision &&
      parse_version(sources.stack.versions.at("liger-kernel")) == Version{0, 8, 0}) {
    scenario.hazards.push_back({"model_cannot_load",
                                "at this stage, Liger 0.8.0 imports a function for this model that it does not have; "
                                "use Liger 0.8.1 or later"});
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
