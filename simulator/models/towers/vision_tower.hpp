#pragma once

#include "model_specs/job/media.hpp"
#include "simulator/models/towers/block.hpp"

namespace memplan {

struct VisionOutput {
  Tensor tokens;
  Tensor last_hidden;
  std::vector<Tensor> deepstack;  // more tokens, to be added after the decoder's first layers
};

// A vision transformer with its projector, from the pixels of patches to the decoder's tokens.
class VisionTower : public Module {
 public:
  virtual VisionOutput operator()(const Tensor& pixels, const Pictures& pictures) const = 0;

  bool input_requires_grad = false;  // transformers' `enable_input_require_grads`

 protected:
  VisionTower(Module& parent, const ModelSpec& model);

  template <typename Kind = VisionBlock>
  void add_blocks(const ModelSpec& model, Attention kind) {
    for (Count i = 0; i < spec().depth; ++i) {
      blocks_.push_back(make<Kind>(spec().names.blocks + ('.' + std::to_string(i)), model, kind));
    }
  }
  const std::vector<const TowerBlock*>& blocks() const { return blocks_; }
  Tensor run_blocks(Tensor hidden, const TowerInputs& inputs) const;

  // A convolution over whole patches, in a module of this name.
  void add_patch_embedding(const char* scope, const char* convolution);
  Tensor embed_patches(const Tensor& pixels) const;
  DType pixel_dtype() const { return convolution_->weight().dtype(); }

  // For a tower of tiles. The first gives each a class token and adds the positions, [1 + patches, width].
  Tensor with_class_token(const Tensor& patches, const Tensor& token, const Tensor& positions) const;
  // The second drops that token, and joins the channels of neighbouring patches in two copies (`pixel_shuffle`).
  Tensor shuffled(const Tensor& hidden) const;
  Count positions_of_tile() const { return spec_.fixed_side * spec_.fixed_side + 1; }

  RotaryTables make_tables(Count patches, DType dtype) const;
  const VisionSpec& spec() const { return spec_; }
  Count merged_width() const { return spec_.width * spec_.merge * spec_.merge; }

 private:
  const VisionSpec& spec_;
  Module* patch_embedding_ = nullptr;
  Convolution* convolution_ = nullptr;
  std::vector<const TowerBlock*> blocks_;
};

inline Tensor row_indices(Count rows) { return empty("arange", Shape{rows}, DType::int64); }

// Each kind has a file in this folder.
VisionTower* add_qwen_tower(Module& parent, const ModelSpec& model, Attention kind);
VisionTower* add_glm_tower(Module& parent, const ModelSpec& model, Attention kind);
VisionTower* add_siglip_tower(Module& parent, const ModelSpec& model, Attention kind);
VisionTower* add_pixtral_tower(Module& parent, const ModelSpec& model, Attention kind);
VisionTower* add_gemma4_tower(Module& parent, const ModelSpec& model, Attention kind);
VisionTower* add_llama4_tower(Module& parent, const ModelSpec& model, Attention kind);
VisionTower* add_intern_tower(Module& parent, const ModelSpec& model, Attention kind);

VisionTower* add_vision_tower(Module& parent, const ModelSpec& model, Attention kind);

}  // namespace memplan
