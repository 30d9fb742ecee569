#include <algorithm>

#include "simulator/models/towers/vision_tower.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// Gemma 3's tower. It mirrors modeling_siglip.py, SiglipVisionTransformer.
class SiglipTower final : public VisionTower {
 public:
  SiglipTower(Module& parent, const ModelSpec& model, Attention kind) : VisionTower(parent, model) {
    add_patch_embedding("embeddings", "patch_embedding");
    positions_ = make<Embedding>("position_embedding", spec().positions, spec().width);
    add_blocks(model, kind);
    last_norm_ = make<Norm>("post_layernorm", spec().width, spec().norm, model.liger);
    projector_ = parent.make<Module>("multi_modal_projector");
    projector_->add_parameter("mm_input_projection_weight", {model.hidden_size, spec().width});
    projector_norm_ = projector_->make<Norm>("mm_soft_emb_norm", spec().width, model.final_norm, model.liger);
  }

  VisionOutput operator()(const Tensor& pixels, const Pictures& pictures) const override {
    const Tensor cast = to(pixels, pixel_dtype());
    const Tensor last_hidden = call(cast, [&](const Tensor& input) {
      const Count each = pictures.patches() / pictures.count;
      Tensor hidden = embed_patches(input);
      hidden = reshape(add({reshape(hidden, {pictures.count, each, spec().width}), (*positions_)(row_indices(each))}),
                       hidden.shape());
      hidden = run_blocks(std::move(hidden), {.rows = pictures.count});
      return (*last_norm_)(hidden);
    });
    return {pool(last_hidden), last_hidden};
  }

 private:
  // Mirrors modeling_gemma3.py, Gemma3MultiModalProjector.forward.
  Tensor pool(const Tensor& hidden) const {
    return projector_->call(hidden, [&](const Tensor& input) {
      const Tensor by_channel = clone(input);
      const Tensor pooled = empty("avg_pool2d", {input.numel() / merged_width(), spec().width}, input.dtype());
      on_backward(pooled, {by_channel}, {by_channel},
                  [](const Node& node, const Tensor&) { return like_inputs("avg_pool2d_backward", node); });
      return to(linear((*projector_norm_)(pooled), projector_->own_parameters().front()->tensor, {}), input.dtype());
    });
  }

  Embedding* positions_ = nullptr;
  Norm* last_norm_ = nullptr;
  Module* projector_ = nullptr;
  Norm* projector_norm_ = nullptr;
};

}  // namespace

VisionTower* add_siglip_tower(Module& parent, const ModelSpec& model, Attention kind) {
  return parent.make<SiglipTower>(model, kind);
}

}  // namespace memplan
