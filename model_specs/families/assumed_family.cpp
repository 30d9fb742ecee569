#include "model_specs/families/assumed_family.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "model_specs/families/registry.hpp"
#include "support/text.hpp"

namespace memplan {
namespace {

// A kind of block, and the parts of the keys by which a config.json shows it.
struct Sign {
  const char* block;
  const char* parts;
  bool (*is_in)(const ModelSpec&) = nullptr;  // null if no family has it
};

constexpr std::array kSigns = {
    Sign{"experts", "expert moe_", [](const ModelSpec& model) { return model.experts() != nullptr; }},
    Sign{"shared experts", "shared_expert moe_shared shared_intermediate intermediate_size_mlp",
         [](const ModelSpec& model) { return model.experts() != nullptr && model.experts()->shared_width > 0; }},
    Sign{"a vision tower", "vision_config visual img_processor",
         [](const ModelSpec& model) { return model.vision.has_value(); }},
    Sign{"latent attention", "kv_lora_rank", [](const ModelSpec& model) { return model.has_latent_attention(); }},
    Sign{"linear attention", "linear_num_ linear_attn lightning",
         [](const ModelSpec& model) { return model.delta_rule() != nullptr; }},
    Sign{"capped attention scores", "attn_logit_softcapping",
         [](const ModelSpec& model) { return model.attention() != nullptr && model.attention()->caps_scores; }},
    Sign{"state-space or convolution layers", "mamba ssm_ state_size hybrid_ conv_L_cache",
         [](const ModelSpec& model) { return model.mamba() != nullptr; }},
    Sign{"another model inside it", "audio_config thinker_config llm_config language_config encoder_layers"},
    Sign{"embeddings in each layer", "per_layer_input",
         [](const ModelSpec& model) { return model.layer_embeddings.width > 0; }},
    Sign{"sparse attention", "index_topk", [](const ModelSpec& model) { return model.has_sparse_attention(); }},
};

// The first key that shows it; empty if there is none.
std::string key_of(const Sign& sign, const Fields& top) {
  for (const Fields& section : {top, top.section("text_config")}) {
    for (const std::string& key : section.keys()) {
      const auto is_part = [&](const std::string& part) { return key.find(part) != std::string::npos; };
      if (section.is_active(key) && std::ranges::any_of(split(sign.parts, ' '), is_part)) return key;
    }
  }
  return "";
}

}  // namespace

const Family& assumed_family(const Fields& top, const std::string& assumed, Warnings& warnings) {
  const std::vector<Family>& table = families();
  std::vector<std::string> known;
  known.reserve(table.size());
  for (const Family& family : table) known.emplace_back(family.type);
  const std::string type = top.text("model_type");
  if (assumed.empty()) {
    for (const Sign& sign : kSigns) {
      if (!key_of(sign, top).empty()) top.fail("model_type", "this kind of model is not modelled");
    }
    top.fail("model_type", fmt::format("not modelled; if its layers are built exactly as those of a known family, such "
                                       "as {0}, --assume-family {0} says so",
                                       nearest(type, known)));
  }
  const auto found = std::ranges::find(table, assumed, &Family::type);
  if (found == table.end()) {
    throw InputError(fmt::format("--assume-family {}: use one of {}", assumed, fmt::join(known, ", ")));
  }
  warnings.push_back(
      {"family_assumed", fmt::format("{} is taken for {}; what it does otherwise is left out", type, assumed)});
  return *found;
}

void check_assumed_blocks(const Fields& top, const ModelSpec& model) {
  for (const Sign& sign : kSigns) {
    const std::string key = key_of(sign, top);
    if (key.empty() || (sign.is_in != nullptr && sign.is_in(model))) continue;
    throw InputError(
        fmt::format("--assume-family {}: its config.json has {}, so this model has {}, which would be left out",
                    model.family->type, key, sign.block));
  }
}

}  // namespace memplan
