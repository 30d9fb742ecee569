#include <algorithm>

#include "simulator/models/towers/vision_tower.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// Mirrors modeling_glm4v.py, Glm4vVisionModel.
class GlmTower final : public VisionTower {
 public:
  GlmTower(Module& parent, const ModelSpec& model, Attention kind) : VisionTower(parent, model) {
    const Count width = spec().width;
    const Count outputs = model.hidden_size;
    embeddings_ = make<Module>("embeddings");
    positions_ = embeddings_->make<Embedding>("position_embedding", spec().positions, width);
    embeddings_->borrow_parameter(*positions_->own_parameters().front());
    add_patch_embedding("patch_embed", "proj");
    add_blocks(model, kind);
    merger_ = make<Module>("merger");
    projection_ = merger_->make<Linear>("proj", outputs, outputs);
    projection_norm_ = merger_->make<Norm>("post_projection_norm", outputs, NormKind::layer);
    mlp_ = merger_->make<GatedMlp>("", ModuleNames(), outputs, spec().projector_width, false, Gating::plain);
    first_norm_ = make<Norm>("post_conv_layernorm", width, spec().norm);
    downsample_ = make<Convolution>("downsample", Shape{outputs, width, spec().merge, spec().merge}, true);
    last_norm_ = make<Norm>("post_layernorm", width, spec().norm);
  }

  VisionOutput operator()(const Tensor& pixels, const Pictures& pictures) const override {
    VisionOutput output;
    const Tensor cast = to(pixels, pixel_dtype());
    output.tokens = call(cast, [&](const Tensor& input) {
      Tensor hidden = (*first_norm_)(embed_patches(input));
      const TowerInputs inputs{.segment = pictures.side * pictures.side,
                               .rotary = make_tables(hidden.size(0), DType::fp32)};
      hidden = embeddings_->call(hidden, [&](const Tensor& patches) {
        return add({patches, sample_positions(patches)});
      });
      hidden = (*last_norm_)(run_blocks(std::move(hidden), inputs));
      hidden = (*downsample_)(hidden, {hidden.numel() / merged_width(), projection_->in_features()});
      output.last_hidden = hidden;
      return merger_->call(hidden, [&](const Tensor& merged) {
        const Tensor activated = gelu((*projection_norm_)((*projection_)(merged)));
        return (*mlp_)(activated, nullptr);
      });
    });
    return output;
  }

 private:
  // Glm4vVisionEmbeddings.forward interpolates the table in fp32.
  Tensor sample_positions(const Tensor& patches) const {
    const Tensor table = to(positions_->weight(), DType::fp32);
    const Tensor sampled = empty("grid_sample", patches.shape(), DType::fp32);
    on_backward(sampled, {table}, {table},
                [](const Node& node, const Tensor&) { return like_inputs("grid_sample", node); });
    return to(sampled, positions_->weight().dtype());
  }

  Module* embeddings_ = nullptr;
  Embedding* positions_ = nullptr;
  Norm* first_norm_ = nullptr;
  Norm* last_norm_ = nullptr;
  Convolution* downsample_ = nullptr;
  Module* merger_ = nullptr;
  Linear* projection_ = nullptr;
  Norm* projection_norm_ = nullptr;
  GatedMlp* mlp_ = nullptr;
};

}  // namespace

VisionTower* add_glm_tower(Module& parent, const ModelSpec& model, Attention kind) {
  return parent.make<GlmTower>(model, kind);
}

}  // namespace memplan
