#include <algorithm>

#include "simulator/models/towers/vision_tower.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// Mirrors modeling_qwen2_vl.py, Qwen2VisionTransformerPretrainedModel, and its successors in modeling_qwen2_5_vl.py and
// modeling_qwen3_vl.py.
class QwenTower final : public VisionTower {
 public:
  QwenTower(Module& parent, const ModelSpec& model, Attention kind) : VisionTower(parent, model) {
    add_patch_embedding("patch_embed", "proj");
    if (spec().positions > 0) {
      positions_ = make<Embedding>("pos_embed", spec().positions, spec().width);
      borrow_parameter(*positions_->own_parameters().front());
    }
    add_blocks(model, kind);
    merger_ = add_merger("merger", model, false);
    for (std::size_t i = 0; i < spec().deepstack_blocks.size(); ++i) {
      deepstack_.push_back(add_merger("deepstack_merger_list." + std::to_string(i), model, true));
    }
  }

  VisionOutput operator()(const Tensor& pixels, const Pictures& pictures) const override {
    VisionOutput output;
    const Tensor cast = to(pixels, pixel_dtype());
    output.tokens = call(cast, [&](const Tensor& input) {
      const Count patches = pictures.patches();
      Tensor hidden = embed_patches(input);
      Tensor position_embeddings;
      if (positions_ != nullptr) {
        position_embeddings = interpolate_positions(patches);
        const bool casts = runtime().behaviour.tower_sums_positions_in_fp32;
        hidden = add({hidden, casts ? to(position_embeddings, hidden.dtype()) : position_embeddings});
      }
      if (spec().window > 0) hidden = gather_rows(hidden, row_indices(patches));
      const Tensor angles = empty("cat", {patches, spec().width / spec().heads * 3 / 2}, DType::fp32);
      TowerInputs inputs{.rotary = make_tables(patches, DType::fp32)};
      for (Count i = 0; i < spec().depth; ++i) {
        const bool has_windows = spec().window > 0 && std::ranges::count(spec().full_attention_blocks, i) == 0;
        const Count side = has_windows ? std::min(spec().window, pictures.side) : pictures.side;
        inputs.segment = side * side;
        hidden = (*blocks()[i])(hidden, inputs);
        if (std::ranges::count(spec().deepstack_blocks, i) == 0) continue;
        output.deepstack.push_back(merge(deepstack_[output.deepstack.size()], hidden));
      }
      output.last_hidden = hidden;
      const Tensor merged = merge(merger_, hidden);
      return spec().window > 0 ? gather_rows(merged, row_indices(merged.size(0))) : merged;
    });
    return output;
  }

 private:
  struct Merger {
    Module* scope = nullptr;
    Norm* norm = nullptr;
    PlainMlp* mlp = nullptr;
    bool normalizes_merged = false;
  };

  Merger add_merger(const std::string& name, const ModelSpec& model, bool normalizes_merged) {
    auto* scope = make<Module>(name);
    const Count normed = normalizes_merged ? merged_width() : spec().width;
    return {scope, scope->make<Norm>(spec().names.merger_norm, normed, spec().norm, model.liger),
            scope->make<PlainMlp>("mlp", spec().names.merger_layers,
                                  Shape{merged_width(), merged_width(), model.hidden_size}, Activation::one_kernel),
            normalizes_merged};
  }

  // Each patch's lies between those of four neighbours (modeling_qwen3_vl.py, Qwen3VLVisionModel.forward).
  Tensor interpolate_positions(Count patches) const {
    const auto neighbours = [&] { return (*positions_)(empty("arange", {4, patches}, DType::int64)); };
    if (runtime().behaviour.tower_sums_positions_in_fp32) {
      const Tensor weights = empty("weights", {4, patches, 1}, DType::fp32);
      return reshape(sum(mul({neighbours(), weights}), 0), {patches, spec().width});
    }
    const Tensor weighted = mul_scalar(neighbours());
    return add({add({select(weighted, 0), select(weighted, 0)}), select(weighted, 0)});
  }

  // Mirrors modeling_qwen2_vl.py, PatchMerger.forward.
  Tensor merge(const Merger& merger, const Tensor& hidden) const {
    return merger.scope->call(hidden, [&](const Tensor& input) {
      const Shape merged{input.numel() / merged_width(), merged_width()};
      const Tensor normed = (*merger.norm)(merger.normalizes_merged ? reshape(input, merged) : input);
      return (*merger.mlp)(reshape(normed, merged), nullptr);
    });
  }

  Embedding* positions_ = nullptr;
  Merger merger_;
  std::vector<Merger> deepstack_;
};

}  // namespace

VisionTower* add_qwen_tower(Module& parent, const ModelSpec& model, Attention kind) {
  return parent.make<QwenTower>(model, kind);
}

}  // namespace memplan
