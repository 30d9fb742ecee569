#include <algorithm>

#include "simulator/models/towers/vision_tower.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// Mirrors modeling_llama4.py, Llama4VisionModel.
class Llama4Tower final : public VisionTower {
 public:
  Llama4Tower(Module& parent, const ModelSpec& model, Attention kind) : VisionTower(parent, model) {
    const Count width = spec().width;
    const Count projected = spec().projector_width;
    add_parameter("class_embedding", {width});
    add_parameter("positional_embedding_vlm", {positions_of_tile(), width});
    patches_ = make<Linear>("patch_embedding.linear", spec().channels * spec().patch * spec().patch, width);
    first_norm_ = make<Norm>("layernorm_pre", width, NormKind::layer);
    last_norm_ = make<Norm>("layernorm_post", width, NormKind::layer);
    add_blocks(model, kind);
    first_ = make<Linear>("vision_adapter.mlp.fc1", merged_width(), projected);
    second_ = make<Linear>("vision_adapter.mlp.fc2", projected, projected);
    projector_ = parent.make<Linear>("multi_modal_projector.linear_1", projected, model.hidden_size);
  }

  VisionOutput operator()(const Tensor& pixels, const Pictures& pictures) const override {
    const Tensor last_hidden = call(pixels, [&](const Tensor& input) {
      Tensor hidden = (*patches_)(clone(empty_like("unfold", input)));
      if (input_requires_grad) hidden.set_requires_grad();
      hidden = with_class_token(hidden, tensor(0), to(tensor(1), hidden.dtype()));
      hidden = (*first_norm_)(hidden);
      const Tensor encoded = run_blocks(hidden, {.rows = pictures.count, .rotary = make_tables(0, DType::fp32)});
      hidden = (*last_norm_)(encoded);
      const Tensor activated = gelu((*first_)(shuffled(hidden)));
      return gelu((*second_)(activated));
    });
    return {(*projector_)(last_hidden), last_hidden};
  }

 private:
  Linear* patches_ = nullptr;
  Norm* first_norm_ = nullptr;
  Norm* last_norm_ = nullptr;
  Linear* first_ = nullptr;
  Linear* second_ = nullptr;
  Linear* projector_ = nullptr;
};

}  // namespace

VisionTower* add_llama4_tower(Module& parent, const ModelSpec& model, Attention kind) {
  return parent.make<Llama4Tower>(model, kind);
}

}  // namespace memplan
