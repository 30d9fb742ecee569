#include "simulator/models/towers/vision_tower.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {

VisionTower::VisionTower(Module& parent, const ModelSpec& model)
    : Module(parent, model.vision.value().names.tower), spec_(model.vision.value()) {}

Tensor VisionTower::run_blocks(Tensor hidden, const TowerInputs& inputs) const {
  for (const TowerBlock* block : blocks_) hidden = (*block)(hidden, inputs);
  return hidden;
}

void VisionTower::add_patch_embedding(const char* scope, const char* convolution) {
  patch_embedding_ = make<Module>(scope);
  convolution_ = patch_embedding_->make<Convolution>(
      convolution, Shape{spec_.width, spec_.channels, spec_.frames, spec_.patch, spec_.patch}, spec_.has_patch_bias);
  patch_embedding_->borrow_parameter(*convolution_->own_parameters().front());
}

// Mirrors modeling_qwen2_vl.py, PatchEmbed.forward, or the convolution in SiglipVisionEmbeddings.forward.
Tensor VisionTower::embed_patches(const Tensor& pixels) const {
  return patch_embedding_->call(pixels, [&](const Tensor& input) {
    Tensor embedded = (*convolution_)(input, {input.size(0), spec_.width});
    if (input_requires_grad && spec_.has_input_hook) embedded.set_requires_grad();
    return embedded;
  });
}

Tensor VisionTower::with_class_token(const Tensor& patches, const Tensor& token, const Tensor& positions) const {
  const Count tiles = patches.size(0) / (positions_of_tile() - 1);
  const Tensor joined = cat({reshape(patches, {tiles, patches.numel() / tiles}),
                             expand(reshape(token, {1, spec_.width}), {tiles, spec_.width})});
  return reshape(add({joined, reshape(positions, {1, positions.numel()})}), {tiles * positions_of_tile(), spec_.width});
}

Tensor VisionTower::shuffled(const Tensor& hidden) const {
  const Shape tiles{hidden.size(0) / positions_of_tile(), positions_of_tile(), spec_.width};
  const Tensor patches = contiguous(clone(slice(reshape(hidden, tiles), 1, tiles[1] - 1)));
  return reshape(clone(patches), {patches.numel() / merged_width(), merged_width()});
}

RotaryTables VisionTower::make_tables(Count patches, DType dtype) const {
  const Shape table{1, 1, patches, spec_.width / spec_.heads};
  return {empty("cos", table, dtype), empty("sin", table, dtype)};
}

VisionTower* add_vision_tower(Module& parent, const ModelSpec& model, Attention kind) {
  switch (model.vision.value().kind) {
    case VisionSpec::Kind::glm: return add_glm_tower(parent, model, kind);
    case VisionSpec::Kind::siglip: return add_siglip_tower(parent, model, kind);
    case VisionSpec::Kind::pixtral: return add_pixtral_tower(parent, model, kind);
    case VisionSpec::Kind::gemma4: return add_gemma4_tower(parent, model, kind);
    case VisionSpec::Kind::llama4: return add_llama4_tower(parent, model, kind);
    case VisionSpec::Kind::intern: return add_intern_tower(parent, model, kind);
    case VisionSpec::Kind::qwen: break;
  }
  return add_qwen_tower(parent, model, kind);
}

}  // namespace memplan
