#include "model_specs/families/model_config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "model_specs/families/assumed_family.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/errors.hpp"
#include "support/fields.hpp"
#include "support/text.hpp"

namespace memplan {

namespace {

const Family& family_of(const Fields& config, const std::string& assumed, Warnings& warnings) {
  if (!config.has("model_type")) config.fail("model_type", "missing; is this a transformers model's config?");
  const std::vector<Family>& table = families();
  const auto found = std::ranges::find(table, config.text("model_type"), &Family::type);
  return found != table.end() ? *found : assumed_family(config, assumed, warnings);
}

// transformers' configuration_utils.py, PretrainedConfig.__init__, makes each key of the file an attribute.
DeclaredCode read_declared_code(const Fields& top, const Fields& decoder) {
  for (const char* key : {"output_attentions", "output_hidden_states"}) {
    if (decoder.flag(key)) decoder.fail(key, "keeping each layer's outputs is not modelled");
  }
  for (const char* key : {"_experts_implementation", "experts_implementation"}) decoder.choice(key, {"grouped_mm"});
  return {top.section("auto_map").has("AutoModelForCausalLM"), top.text("_attn_implementation"),
          top.text("attn_implementation"), top.flag("_attn_implementation_autoset")};
}

// The decoder's settings under Llama's names: the family's defaults, the top level, and then any `text_config`.
Document decoder_config(const Document& document, const Family& family, const char* decoder_key) {
  Document config = Document::parse_json(family.defaults, document.source());
  config.update(document);
  config.update(Fields(document).section_as_document(decoder_key));
  for (const auto& [key, usual] : family.own_keys) {
    if (!Fields(config).has(key)) continue;
    config.erase(usual);
    config.rename(key, usual);
  }
  return config;
}

const Family& family_of_decoder(const Fields& top, const Family& family) {
  if (family.decoders.empty()) return family;
  const std::string type =
      top.section(family.decoder_key).choice("model_type", {family.decoders.begin(), family.decoders.end()});
  return *std::ranges::find(families(), type, &Family::type);
}

DType read_dtype(const Fields& top, const Fields& decoder, const Family& family, Warnings& warnings) {
  for (const Fields* config : {&top, &decoder}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (!config->has(key)) continue;
      const std::string name = config->choice(key, {"float32", "bfloat16", "float16"});
      return name == "float32" ? DType::fp32 : name == "bfloat16" ? DType::bf16 : DType::fp16;
    }
  }
  if (family.casts_itself) return DType::bf16;
  warnings.push_back(
      {"model_dtype_assumed", top.describe("torch_dtype") + " is missing, so float32 weights are assumed"});
  return DType::fp32;
}

void check_heads(const Fields& config, const AttentionSpec& attention) {
  if (attention.heads % attention.kv_heads != 0) config.fail("num_key_value_heads", "must divide num_attention_heads");
  if (attention.head_dim < 2 || attention.head_dim > kHeads.most || attention.head_dim % 2 != 0) {
    config.fail("num_attention_heads", fmt::format("the size of a head must be even, from 2 to {}", kHeads.most));
  }
}

}  // namespace

ModelSpec read_model(const Document& document, const std::string& assumed_family, Warnings& warnings) {
  const Fields top(document);
  const Family& family = family_of(top, assumed_family, warnings);
  const Document root = family.root_key != nullptr ? top.section_as_document(family.root_key) : document;
  const Family& inner = family_of_decoder(top, family);
  const Document decoder = decoder_config(root, inner, family.decoder_key);
  const Fields config(decoder);
  ModelSpec model = inner.read(config);
  model.first_release = std::max(family.first_release, inner.first_release);
  model.source = document.source();
  model.family = &family;
  model.dtype = read_dtype(top, config, family, warnings);
  model.quantization = read_checkpoint_quantization(top);
  model.declared = read_declared_code(top, config);
  if (family.read_tower != nullptr) {
    const VisionSpec& tower = model.vision.emplace(family.read_tower(Fields(root)));
    if (tower.width % (2 * tower.heads) != 0) top.fail("vision_config", "the heads must divide the width evenly");
    model.names.decoder = "language_model";
    model.head.ties_embeddings = top.flag("tie_word_embeddings", model.head.ties_embeddings);
  }
  if (family.read_rest != nullptr) family.read_rest(top, model);
  for (const LayerSpec& layer : model.layers) {
    if (const AttentionSpec* attention = layer.attention()) check_heads(config, *attention);
  }
  if (top.text("model_type") != family.type) check_assumed_blocks(top, model);
  return model;
}

}  // namespace memplan
