#include "model_specs/families/quantization.hpp"

#include <algorithm>

#include "support/fields.hpp"

namespace memplan {

namespace {

Quantization read_bitsandbytes(const Fields& section) {
  const bool has_4_bits = section.flag("load_in_4bit");
  return {.method = has_4_bits ? Quantization::Method::bnb4 : Quantization::Method::bnb8,
          .bits = has_4_bits ? 4 : 8,
          .quantizes_scales = has_4_bits && section.flag("bnb_4bit_use_double_quant"),
          .packs_into_bytes = section.text("bnb_4bit_quant_storage", "uint8") == "uint8",
          .spared = section.list("llm_int8_skip_modules"),
          .is_in_checkpoint = true};
}

}  // namespace

Quantization read_checkpoint_quantization(const Fields& config) {
  using enum Quantization::Method;
  if (!config.is_active("quantization_config")) return {};
  const Fields section = config.section("quantization_config");
  if (section.flag("load_in_4bit") || section.flag("load_in_8bit")) return read_bitsandbytes(section);
  if (!section.has("quant_method")) section.fail("quant_method", "missing; add it");
  const std::string name = section.choice("quant_method", {"gptq", "awq", "fp8", "mxfp4"});
  if (name == "fp8" || name == "mxfp4") return {.method = dequantized};
  for (const char* key : {"lm_head", "modules_in_block_to_quantize", "dynamic"}) {
    if (section.is_active(key)) section.fail(key, "choosing the quantized layers is not modelled");
  }
  Quantization stored{.method = name == "gptq" ? gptq : awq,
                      .bits = section.count("bits", 4, {2, 8}),
                      .group = std::max<Count>(section.count("group_size", 128, {-1, 1 << 18}), 0),
                      .spared = section.list("modules_to_not_convert")};
  if (stored.method == gptq) stored.spared = {"visual", "vision_tower", "multi_modal_projector"};  // only the decoder
  return stored;
}

}  // namespace memplan
