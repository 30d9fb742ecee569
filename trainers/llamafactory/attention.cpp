#include "trainers/llamafactory/attention.hpp"

#include "support/fields.hpp"
#include "trainers/common/model_code.hpp"
#include "trainers/llamafactory/job.hpp"
#include "trainers/llamafactory/releases.hpp"

namespace memplan::llamafactory {

// model/model_utils/attention.py, configure_attn_implementation. Unless the stack says whether flash-attn is installed,
// it is taken to be there only if the config asks for it and the device can run it.
Attention read_attention(const Sources& sources) {
  const ModelSpec& model = *sources.model;
  const Device& device = sources.hardware.device;
  const Stack& stack = sources.stack;
  const Release release(stack);
  const AttentionSpec attention = model.attention() ? *model.attention() : AttentionSpec();
  const std::string name = Fields(sources.train).choice("flash_attn", {"auto", "sdpa", "disabled", "fa2"});
  if (attention.has_sinks && device.compute_capability / 10 == 9 && release.fuses_attention_sinks()) {
    return Attention::flash;
  }

  const bool is_cuda = device.platform == Platform::cuda;
  const bool has_package =
      is_cuda && (stack.versions.contains("flash-attn") ||
                  (name == "fa2" && device.has_flash_attention && !stack.missing.contains("flash-attn")));
  const bool has_flash = has_package || (!is_cuda && release.offers_flash_on_ascend());
  Attention wanted = name == "disabled" ? Attention::eager : Attention::sdpa;
  if (attention.caps_scores && (name == "auto" || name == "fa2")) {
    wanted = has_package ? Attention::flash : Attention::eager;
  } else if (name == "fa2" && has_flash) {
    wanted = Attention::flash;
  } else if (name == "auto" || name == "fa2") {
    wanted = default_attention(sources);
  }
  const bool has_sdpa = is_cuda ? stack.behaviour.has_sdpa : stack.behaviour.ascend_has_sdpa;
  if (wanted == Attention::sdpa && !has_sdpa) wanted = Attention::eager;
  // A model's own code ignores the choice, and LLaMA-Factory replaces it where there are sinks. The others stop.
  if (wanted == Attention::flash && !model.offers(wanted) && !model.uses_remote_code && !attention.has_sinks) {
    Fields(sources.train).fail("flash_attn", "this model does not run with FlashAttention-2; use sdpa");
  }
  return model.offers(wanted) ? wanted : model.attention_kernels.front();
}

bool needs_linear_attention_kernels(const Sources& sources) {
  return sources.model->delta_rule() != nullptr && sources.model->vision &&
         Release(sources.stack).patches_delta_rule() && !is_chat(sources);
}

}  // namespace memplan::llamafactory
