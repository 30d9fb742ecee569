#pragma once

#include <string>
#include <vector>

#include "model_specs/families/dtype.hpp"

namespace memplan {

class Fields;

// How the weights of linear layers are stored.
struct Quantization {
  enum class Method { none, bnb4, bnb8, gptq, awq, dequantized };  // the last: FP8 and MXFP4, widened as they load

  Method method = Method::none;
  Count bits = 0;
  Count group = 0;  // of inputs that share a scale; 0 for all
  bool quantizes_scales = false;
  DType compute_dtype = DType::fp16;
  bool packs_into_bytes = false;    // bitsandbytes' default; otherwise its 4 bits pose as `compute_dtype`
  std::vector<std::string> spared;  // parts of module names
  bool spares_routers = false;      // Checkpoints always do.
  bool is_in_checkpoint = false;    // bitsandbytes has then nothing to quantize as it loads.
  bool takes_stacked_experts = false;
  bool takes_head = false;

  bool packs() const { return method != Method::none && method != Method::dequantized; }
  bool is_bitsandbytes() const { return method == Method::bnb4 || method == Method::bnb8; }
};

Quantization read_checkpoint_quantization(const Fields& config);

}  // namespace memplan
