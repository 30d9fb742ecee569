#pragma once

#include <array>

#include "model_specs/job/job.hpp"
#include "model_specs/job/sources.hpp"

// LoRA and quantization, as loaders/adapter.py and loaders/model.py set them up.
namespace memplan::axolotl {

inline constexpr std::array kLoraKernelKeys = {"lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"};

Lora read_lora(const Sources& sources);

// With bitsandbytes' format in place of the checkpoint's, if the config asks for one.
Quantization read_quantization(const Sources& sources, DType dtype);

}  // namespace memplan::axolotl
