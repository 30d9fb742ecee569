#include "trainers/common/model_code.hpp"

#include <nlohmann/json.hpp>

#include "trainers/common/training_arguments.hpp"

namespace memplan {

// transformers' configuration_utils.py, PretrainedConfig.from_dict, drops the key without an underscore before 5.4.
// From 4.46 to 4.53, modeling_utils.py, PreTrainedModel.from_pretrained, takes `_attn_implementation_autoset` to mean
// that the choice has been made, and the default is then eager.
Attention default_attention(const Sources& sources) {
  const ModelSpec& model = *sources.model;
  const DeclaredCode& declared = model.declared;
  const auto since = [&](Version first) { return sources.stack.is_at_least("transformers", first); };
  std::string name = declared.attention.empty() && since({5, 4}) ? declared.attention_argument : declared.attention;
  if (name.empty() && declared.skips_choice && since({4, 46}) && !since({4, 54})) name = "eager";
  if (name.empty() && sources.stack.behaviour.family_refuses_sdpa) name = "eager";
  if (name.empty() || model.uses_remote_code) return model.attention_kernels.front();
  const Document config({{"attn_implementation", name}}, model.source);
  const auto wanted = choose<Attention>(
      Fields(config), "attn_implementation",
      {{"sdpa", Attention::sdpa}, {"eager", Attention::eager}, {"flash_attention_2", Attention::flash}});
  if (!model.offers(wanted)) Fields(config).fail("attn_implementation", "not modelled for this model");
  return wanted;
}

void refuse_remote_code(const Fields& train, const Scenario& scenario, bool is_trusted) {
  const ModelSpec& model = scenario.model;
  if (!is_trusted || !model.declared.has_remote_code || model.uses_remote_code || scenario.job.megatron()) return;
  train.fail("trust_remote_code",
             model.name +
                 " brings its own code, which then runs in place of transformers' and can need much more; only "
                 "transformers' is modelled");
}

}  // namespace memplan
