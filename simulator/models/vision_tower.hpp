#pragma once

#include "model_specs/families/model.hpp"
#include "simulator/models/attend.hpp"
#include "simulator/models/mlp.hpp"

namespace memplan {

struct VisionInputs {
  Pictures pictures;
  Count segment = 0;  // patches that attend to each other
  RotaryTables rotary;
};

// Mirrors transformers' modeling_qwen2_vl.py, Qwen2VLVisionBlock, and modeling_siglip.py, SiglipEncoderLayer.
class VisionBlock final : public Block {
 public:
  VisionBlock(Module& parent, const std::string& name, const ModelSpec& spec, Attention kind);
  Tensor operator()(const Tensor& hidden, const VisionInputs& inputs) const;

 private:
  Tensor forward(const Tensor& hidden, const VisionInputs& inputs) const;
  Heads project(const Tensor& x, const VisionInputs& inputs) const;
  Tensor attend_within_segments(const Heads& heads, const VisionInputs& inputs) const;

  const VisionSpec& spec_;
  Attention kind_;
  DType dtype_;
  bool fuses_rotary_;
  Norm* first_norm_ = nullptr;
  Norm* second_norm_ = nullptr;
  Module* attention_ = nullptr;
  std::vector<const Linear*> projections_;  // the last is the output's
  FeedForward* mlp_ = nullptr;
};

struct VisionOutput {
  Tensor tokens;
  Tensor last_hidden;
  std::vector<Tensor> deepstack;  // more tokens, to be added after the decoder's first layers
};

// Qwen's vision transformers, and Gemma 3's SigLIP, each with its projector.
// It mirrors modeling_qwen2_vl.py, Qwen2VisionTransformerPretrainedModel, its successors in modeling_qwen2_5_vl.py and
// modeling_qwen3_vl.py, and modeling_siglip.py, SiglipVisionTransformer.
class VisionTower final : public Module {
 public:
  VisionTower(Module& parent, const ModelSpec& spec, Attention kind);
  VisionOutput operator()(const Tensor& pixels, const Pictures& pictures) const;

  bool input_requires_grad = false;  // transformers' `enable_input_require_grads`

 private:
  struct Merger {
    Module* scope = nullptr;
    Norm* norm = nullptr;
    PlainMlp* mlp = nullptr;
    bool normalizes_merged = false;
  };

  Merger add_merger(const std::string& name, const ModelSpec& spec, bool normalizes_merged);
  Tensor embed(const Tensor& pixels, Count patches) const;
  Tensor interpolate_positions(Count patches) const;
  Tensor merge(const Merger& merger, const Tensor& hidden) const;
  Tensor pool(const Tensor& hidden) const;
  Count merged_width() const { return spec_.width * spec_.merge * spec_.merge; }

  const VisionSpec& spec_;
  Module* patch_embed_ = nullptr;
  Convolution* convolution_ = nullptr;
  Embedding* positions_ = nullptr;
  std::vector<const VisionBlock*> blocks_;
  Norm* last_norm_ = nullptr;
  Merger merger_;
  std::vector<Merger> deepstack_;
};

}  // namespace memplan
