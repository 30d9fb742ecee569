#include <algorithm>

#include "simulator/models/towers/vision_tower.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// Mirrors modeling_internvl.py, InternVLVisionModel and InternVLModel.get_image_features.
class InternTower final : public VisionTower {
 public:
  InternTower(Module& parent, const ModelSpec& model, Attention kind) : VisionTower(parent, model) {
    embeddings_ = make<Module>("embeddings");
    embeddings_->add_parameter("cls_token", {1, 1, spec().width});
    embeddings_->add_parameter("position_embeddings", {1, positions_of_tile(), spec().width});
    add_patch_embedding("embeddings.patch_embeddings", "projection");
    add_blocks(model, kind);
    projector_ = parent.make<Module>("multi_modal_projector");
    norm_ = projector_->make<Norm>("layer_norm", merged_width(), NormKind::layer);
    mlp_ = projector_->make<PlainMlp>("", "linear_", Shape{merged_width(), model.hidden_size, model.hidden_size},
                                      Activation::one_kernel);
  }

  VisionOutput operator()(const Tensor& pixels, const Pictures& pictures) const override {
    const Tensor cast = to(pixels, pixel_dtype());
    const Tensor last_hidden = call(cast, [&](const Tensor& input) {
      const Tensor embedded = embeddings_->call(input, [&](const Tensor& tiles) {
        const std::vector<Parameter*>& own = embeddings_->own_parameters();
        return with_class_token(embed_patches(tiles), own.front()->tensor, own.back()->tensor);
      });
      return run_blocks(embedded, {.rows = pictures.count});
    });
    const auto project = [&](const Tensor& merged) { return (*mlp_)((*norm_)(merged), nullptr); };
    return {projector_->call(shuffled(last_hidden), project), last_hidden};
  }

 private:
  Module* embeddings_ = nullptr;
  Module* projector_ = nullptr;
  Norm* norm_ = nullptr;
  PlainMlp* mlp_ = nullptr;
};

}  // namespace

VisionTower* add_intern_tower(Module& parent, const ModelSpec& model, Attention kind) {
  return parent.make<InternTower>(model, kind);
}

}  // namespace memplan
