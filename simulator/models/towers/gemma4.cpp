#include <algorithm>

#include "simulator/models/towers/vision_tower.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// All of these mirror modeling_gemma4.py. This is Gemma4ClippableLinear.
class ClippableLinear final : public Module {
 public:
  ClippableLinear(Module& parent, const std::string& name, Count in, Count out, bool clips)
      : Module(parent, name), linear_(*this, "linear", in, out), clips_(clips) {}

  Tensor operator()(const Tensor& x) const {
    return call(x, [&](const Tensor& input) {
      if (!clips_) return linear_(input);
      Tensor y = clamp(input);
      y = linear_(y);
      return clamp(y);
    });
  }

 private:
  Linear linear_;
  bool clips_;
};

// Gemma4VisionEncoderLayer.
class Gemma4VisionBlock final : public TowerBlock {
 public:
  Gemma4VisionBlock(Module& parent, const std::string& name, const ModelSpec& model, Attention kind)
      : TowerBlock(parent, name),
        spec_(model.vision.value()),
        kind_(kind),
        dtype_(model.dtype),
        attention_(*this, "self_attn"),
        mlp_(*this, "mlp") {
    const Count width = spec_.width;
    for (const char* role : {"q_proj", "k_proj", "v_proj", "o_proj"}) {
      projections_.push_back(attention_.make<ClippableLinear>(role, width, width, spec_.clips_linears));
    }
    head_norms_ = {attention_.make<Norm>("q_norm", width / spec_.heads, spec_.norm),
                   attention_.make<Norm>("k_norm", width / spec_.heads, spec_.norm),
                   attention_.make<Norm>("v_norm", 0, NormKind::unweighted)};
    gate_ = mlp_.make<ClippableLinear>("gate_proj", width, spec_.inner_width, spec_.clips_linears);
    up_ = mlp_.make<ClippableLinear>("up_proj", width, spec_.inner_width, spec_.clips_linears);
    down_ = mlp_.make<ClippableLinear>("down_proj", spec_.inner_width, width, spec_.clips_linears);
    for (const char* role :
         {"input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"}) {
      norms_.push_back(make<Norm>(role, width, spec_.norm));
    }
  }

 private:
  Tensor forward(const Tensor& hidden, const TowerInputs& inputs) const override {
    return call_once(hidden, [&](const Tensor& input) {
      Tensor x = (*norms_[0])(input);
      x = attention_.call({}, [&](const Tensor&) { return attend_to(x, inputs); });
      x = (*norms_[1])(x);
      const Tensor residual = x = add({input, x});
      x = (*norms_[2])(x);
      x = mlp_.call(x, [&](const Tensor& normed) { return (*down_)(mul({gelu((*gate_)(normed)), (*up_)(normed)})); });
      x = (*norms_[3])(x);
      return add({residual, x});
    });
  }

  Tensor attend_to(const Tensor& x, const TowerInputs& inputs) const {
    const auto states = [&](std::size_t i) {
      Tensor heads = as_tower_heads((*projections_[i])(x), spec_.heads, inputs);
      heads = (*head_norms_[i])(heads);
      return i < 2 ? clone(rotated(heads, inputs.rotary)) : heads;  // Each axis turns half of the channels.
    };
    const Heads heads{states(0), states(1), states(2)};
    return (*projections_.back())(contiguous(reshape(attend_in_tower(heads, inputs, kind_, dtype_), x.shape())));
  }

  const VisionSpec& spec_;
  Attention kind_;
  DType dtype_;
  Module attention_;
  Module mlp_;
  std::vector<const ClippableLinear*> projections_;
  std::vector<const Norm*> head_norms_;
  std::vector<const Norm*> norms_;
  ClippableLinear* gate_ = nullptr;
  ClippableLinear* up_ = nullptr;
  ClippableLinear* down_ = nullptr;
};

// Gemma4VisionModel, and Gemma4MultimodalEmbedder after it.
class Gemma4Tower final : public VisionTower {
 public:
  Gemma4Tower(Module& parent, const ModelSpec& model, Attention kind) : VisionTower(parent, model), kind_(kind) {
    embedder_ = make<Module>("patch_embedder");
    embedder_->add_parameter("position_embedding_table", {2, spec().positions, spec().width});
    patches_ = embedder_->make<Linear>("input_proj", spec().channels * spec().patch * spec().patch, spec().width);
    add_blocks<Gemma4VisionBlock>(model, kind);
    projector_ = parent.make<Module>("embed_vision");
    projection_ = projector_->make<Linear>("embedding_projection", spec().width, model.hidden_size);
    norm_ = projector_->make<Norm>("embedding_pre_projection_norm", 0, NormKind::unweighted);
  }

  VisionOutput operator()(const Tensor& pixels, const Pictures& pictures) const override {
    const Tensor pooled = call(pixels, [&](const Tensor& input) {
      const Tensor embedded = embedder_->call(input, [&](const Tensor& patches) { return embed(patches); });
      return pool(encode(embedded, pictures.count), pictures);
    });
    return {projector_->call({}, [&](const Tensor&) { return (*projection_)((*norm_)(pooled)); }), pooled};
  }

 private:
  // Gemma4VisionPatchEmbedder.forward.
  Tensor embed(const Tensor& pixels) const {
    const Tensor& table = embedder_->own_parameters().front()->tensor;
    const Tensor scaled = to(mul_scalar(add_scalar(pixels)), table.dtype());
    const Tensor hidden = (*patches_)(scaled);
    return add({hidden, linear_map("where", positions_of(pixels.size(0), table))});
  }

  Tensor positions_of(Count patches, const Tensor& table) const {
    if (!runtime().behaviour.tower_spells_out_positions) {
      const Tensor places = row_indices(patches);
      return add({embedding(places, select(table, 0)), embedding(places, select(table, 0))});
    }
    const Tensor one_hot = to(empty("one_hot", {2, patches, spec().positions}, DType::int64), table.dtype());
    return reshape(sum(matmul({one_hot, table}), 0), {patches, spec().width});
  }

  Tensor encode(const Tensor& embedded, Count pictures) const {
    const Count each = spec().padded_to;
    const Shape table{1, pictures, each, spec().width / spec().heads};
    // SDPA's mask is a view of one row for each picture, until the kernel widens it.
    const Shape square{pictures, 1, each, each};
    const Tensor mask = kind_ == Attention::eager ? empty("attention_mask", square, embedded.dtype())
                                                  : empty("attention_mask", square, DType::boolean);
    return run_blocks(embedded,
                      {.rows = pictures,
                       .mask = mask,
                       .rotary = {empty("cos", table, embedded.dtype()), empty("sin", table, embedded.dtype())}});
  }

  // Gemma4VisionPooler.forward averages by a product with one-hot weights.
  Tensor pool(const Tensor& hidden, const Pictures& pictures) const {
    const Count each = spec().padded_to;
    const Shape by_token{pictures.count, each / (spec().merge * spec().merge), each};
    const Tensor blanked = reshape(linear_map("masked_fill", hidden), {pictures.count, each, spec().width});
    const Tensor weights = mul_scalar(to(empty("one_hot", by_token, DType::int64), DType::fp32));
    const Tensor means = to(matmul({weights, to(blanked, DType::fp32)}), hidden.dtype());
    return gather_rows(reshape(means, {means.numel() / spec().width, spec().width}),
                       row_indices(pictures.tokens(spec())));
  }

  Attention kind_;
  Module* embedder_ = nullptr;
  Linear* patches_ = nullptr;
  Module* projector_ = nullptr;
  Linear* projection_ = nullptr;
  Norm* norm_ = nullptr;
};

}  // namespace

VisionTower* add_gemma4_tower(Module& parent, const ModelSpec& model, Attention kind) {
  return parent.make<Gemma4Tower>(model, kind);
}

}  // namespace memplan
