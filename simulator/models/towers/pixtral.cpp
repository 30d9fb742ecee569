#include <algorithm>

#include "simulator/models/towers/vision_tower.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// Mirrors modeling_pixtral.py, PixtralVisionModel. All patches of a batch are one row, and but for FlashAttention-2 a
// dense mask keeps the pictures apart. So its memory grows with the square of their number.
class PixtralTower final : public VisionTower {
 public:
  PixtralTower(Module& parent, const ModelSpec& model, Attention kind) : VisionTower(parent, model), kind_(kind) {
    add_patch_embedding("", "patch_conv");
    first_norm_ = make<Norm>("ln_pre", spec().width, spec().norm);
    add_blocks(model, kind);
    projector_ = parent.make<Module>("multi_modal_projector");
    projector_norm_ = projector_->make<Norm>("norm", spec().width, spec().norm);
    merging_ = projector_->make<Linear>("patch_merger.merging_layer", merged_width(), spec().width);
    first_ = projector_->make<Linear>("linear_1", spec().width, model.hidden_size);
    second_ = projector_->make<Linear>("linear_2", model.hidden_size, model.hidden_size);
  }

  VisionOutput operator()(const Tensor& pixels, const Pictures& /*pictures*/) const override {
    VisionOutput output;
    std::vector<Tensor> hidden_states;  // The model asks for those of every block, and takes the last.
    output.last_hidden = call(pixels, [&](const Tensor& input) {
      const Count patches = input.size(0);
      const Tensor embedded = embed_patches(to(input, pixel_dtype()));
      Tensor hidden = (*first_norm_)(clone(embedded));
      TowerInputs inputs{.rotary = make_tables(patches, hidden.dtype())};
      if (kind_ != Attention::flash) inputs.mask = empty("attention_mask", {1, 1, patches, patches}, hidden.dtype());
      for (const TowerBlock* block : blocks()) hidden = (*block)(hidden_states.emplace_back(hidden), inputs);
      return hidden;
    });
    output.tokens = projector_->call(output.last_hidden, [&](const Tensor& input) { return project(input); });
    return output;
  }

 private:
  // modeling_mistral3.py, Mistral3MultiModalProjector.forward.
  Tensor project(const Tensor& hidden) const {
    Tensor x = (*projector_norm_)(hidden);
    x = (*merging_)(reshape(clone(linear_map("unfold", x)), {x.numel() / merged_width(), merged_width()}));
    x = gelu((*first_)(x));
    return (*second_)(x);
  }

  Attention kind_;
  Norm* first_norm_ = nullptr;
  Module* projector_ = nullptr;
  Norm* projector_norm_ = nullptr;
  Linear* merging_ = nullptr;
  Linear* first_ = nullptr;
  Linear* second_ = nullptr;
};

}  // namespace

VisionTower* add_pixtral_tower(Module& parent, const ModelSpec& model, Attention kind) {
  return parent.make<PixtralTower>(model, kind);
}

}  // namespace memplan
