#include "simulator/models/vision_tower.hpp"

#include <algorithm>

#include "simulator/operators/attention.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

Norm* add_norm(Module& parent, const std::string& name, const ModelSpec& spec, Count width) {
  return parent.make<Norm>(name, width, spec.vision->norm, spec.liger);
}

Tensor row_indices(Count rows) { return empty("arange", Shape{rows}, DType::int64); }

}  // namespace

VisionBlock::VisionBlock(Module& parent, const std::string& name, const ModelSpec& spec, Attention kind)
    : Block(parent, name),
      spec_(*spec.vision),
      kind_(kind),
      dtype_(spec.dtype),
      fuses_rotary_(spec.liger.tower_rotary) {
  const Count width = spec_.width;
  first_norm_ = add_norm(*this, spec_.names.first_norm, spec, width);
  second_norm_ = add_norm(*this, spec_.names.second_norm, spec, width);
  attention_ = make<Module>(spec_.names.attention);
  const auto projection = [&](const char* role, Count parts) {
    return attention_->make<Linear>(role, width, parts * width, true);
  };
  if (spec_.has_fixed_size()) {
    projections_ = {projection("k_proj", 1), projection("v_proj", 1), projection("q_proj", 1),
                    projection("out_proj", 1)};
  } else {
    projections_ = {projection("qkv", 3), projection("proj", 1)};
  }
  if (spec_.has_gated_mlp) {
    mlp_ = make<GatedMlp>("mlp", ModuleNames(), width, spec_.inner_width, true, Gating::plain);
  } else {
    mlp_ = make<PlainMlp>("mlp", spec_.names.mlp_layers, Shape{width, spec_.inner_width, width}, spec_.activation);
  }
}

Tensor VisionBlock::operator()(const Tensor& hidden, const VisionInputs& inputs) const {
  return enter(hidden, [&](const Tensor& input) {
    if (!is_wrapped()) return forward(input, inputs);
    return wrapper([this, inputs](const Tensor& x, const Tensor&) { return forward(x, inputs); }, input, {});
  });
}

Tensor VisionBlock::forward(const Tensor& hidden, const VisionInputs& inputs) const {
  return call_once(hidden, [&](const Tensor& input) {
    const auto part = [&](const auto& run, Tensor x) {
      if (wrapper_of_parts == nullptr || !runtime().grad_enabled) return run(std::move(x));
      return wrapper_of_parts([run](const Tensor& y, const Tensor&) { return run(y); }, x, {});
    };
    const auto attention = [this, inputs](const Tensor& y) {
      return attention_->call(y, [&](const Tensor& normed) {
        const Heads heads = project(normed, inputs);
        return (*projections_.back())(contiguous(reshape(attend_within_segments(heads, inputs), normed.shape())));
      });
    };
    Tensor x = part(attention, part([this](const Tensor& y) { return (*first_norm_)(y); }, input));
    x = add({input, x});
    Tensor update = part([this](const Tensor& y) { return (*mlp_)(y, nullptr); },
                         part([this](const Tensor& y) { return (*second_norm_)(y); }, x));
    return add({x, std::move(update)});
  });
}

// The first half of VisionAttention.forward (modeling_qwen2_vl.py), or of SiglipAttention.forward.
Heads VisionBlock::project(const Tensor& x, const VisionInputs& inputs) const {
  const Count rows = spec_.has_fixed_size() ? inputs.pictures.count : 1;
  const auto as_heads = [&](const Tensor& states) {
    return transpose(reshape(states, {rows, x.size(0) / rows, spec_.heads, spec_.width / spec_.heads}), 1, 2);
  };
  const auto projected = [&](std::size_t i) { return (*projections_[i])(x); };
  if (spec_.has_fixed_size()) return {as_heads(projected(2)), as_heads(projected(0)), as_heads(projected(1))};
  const std::vector<Tensor> parts = split(projected(0), -1, {spec_.width, spec_.width, spec_.width});
  Heads heads{as_heads(parts[0]), as_heads(parts[1]), as_heads(parts[2])};
  if (fuses_rotary_) {  // liger_kernel/transformers/rope.py, liger_rotary_pos_emb_vision
    const std::array wide = {liger_rotate(to(heads.query, DType::fp32)), liger_rotate(to(heads.key, DType::fp32))};
    return {to(wide[0], heads.query.dtype()), to(wide[1], heads.key.dtype()), heads.value};
  }
  rotate(heads.query, heads.key, inputs.rotary, {.kind = Rotary::Kind::in_fp32});
  return heads;
}

// The second half of that forward. Newer transformers runs each segment apart and joins the results. The fused kernels
// then need as much as for one long segment, and eager attention as much as if every patch saw one segment's keys.
Tensor VisionBlock::attend_within_segments(const Heads& given, const VisionInputs& inputs) const {
  const Count patches = inputs.pictures.patches();
  const TowerMask masking = runtime().behaviour.tower_mask;
  AttentionCall settings{.kind = kind_, .batch = {.samples = given.query.size(0)}, .weights_dtype = dtype_};
  Heads heads = given;
  Tensor weights;
  if (spec_.has_fixed_size() || kind_ == Attention::flash) return attend(heads, settings, weights);
  if (masking != TowerMask::none) {
    settings.mask =
        empty("attention_mask", {1, 1, patches, patches}, kind_ == Attention::sdpa ? DType::boolean : dtype_);
    if (kind_ == Attention::eager) return attend(heads, settings, weights);
    return transpose(
        sdpa(heads.query, heads.key, heads.value, settings.mask, 0, masking == TowerMask::dense_without_batch), 1, 2);
  }
  if (kind_ == Attention::eager) {
    heads.key = slice(heads.key, 2, inputs.segment);
    heads.value = slice(heads.value, 2, inputs.segment);
  }
  const Tensor pieces = attend(heads, settings, weights);
  weights = {};
  return clone(pieces);
}

VisionTower::VisionTower(Module& parent, const ModelSpec& spec, Attention kind)
    : Module(parent, spec.vision->names.tower), spec_(*spec.vision) {
  patch_embed_ = make<Module>(spec_.names.patch_embedding);
  convolution_ = patch_embed_->make<Convolution>(
      spec_.names.convolution, Shape{spec_.width, spec_.channels, spec_.frames, spec_.patch, spec_.patch},
      spec_.has_patch_bias);
  patch_embed_->borrow_parameter(*convolution_->own_parameters().front());
  if (spec_.positions > 0) {
    positions_ = make<Embedding>(spec_.names.positions, spec_.positions, spec_.width);
    if (!spec_.has_fixed_size()) borrow_parameter(*positions_->own_parameters().front());
  }
  for (Count i = 0; i < spec_.depth; ++i) {
    blocks_.push_back(make<VisionBlock>(spec_.names.blocks + ('.' + std::to_string(i)), spec, kind));
  }
  if (spec_.has_fixed_size()) {
    last_norm_ = add_norm(*this, "post_layernorm", spec, spec_.width);
    merger_.scope = parent.make<Module>("multi_modal_projector");
    merger_.scope->add_parameter("mm_input_projection_weight", {spec.hidden_size, spec_.width});
    merger_.norm = merger_.scope->make<Norm>("mm_soft_emb_norm", spec_.width, spec.final_norm, spec.liger);
    return;
  }
  merger_ = add_merger("merger", spec, false);
  for (std::size_t i = 0; i < spec_.deepstack_blocks.size(); ++i) {
    deepstack_.push_back(add_merger("deepstack_merger_list." + std::to_string(i), spec, true));
  }
}

VisionTower::Merger VisionTower::add_merger(const std::string& name, const ModelSpec& spec, bool normalizes_merged) {
  auto* scope = make<Module>(name);

  return {scope, add_norm(*scope, spec_.names.merger_norm, spec, normalizes_merged ? merged_width() : spec_.width),
          scope->make<PlainMlp>("mlp", spec_.names.merger_layers,
                                Shape{merged_width(), merged_width(), spec.hidden_size}, Activation::one_kernel),
          normalizes_merged};
}

VisionOutput VisionTower::operator()(const Tensor& pixels, const Pictures& pictures) const {
  VisionOutput output;
  const Tensor cast = to(pixels, convolution_->weight().dtype());
  output.tokens = call(cast, [&](const Tensor& input) {
    const Count patches = pictures.patches();
    Tensor hidden = embed(input, patches);
    Tensor position_embeddings;
    if (spec_.has_fixed_size()) {
      const Count each = patches / pictures.count;
      const Tensor sum = add({reshape(hidden, {pictures.count, each, spec_.width}), (*positions_)(row_indices(each))});
      hidden = reshape(sum, hidden.shape());
    } else if (positions_ != nullptr) {
      position_embeddings = interpolate_positions(patches);
      const bool casts = runtime().behaviour.tower_sums_positions_in_fp32;
      hidden = add({hidden, casts ? to(position_embeddings, hidden.dtype()) : position_embeddings});
    }
    if (spec_.window > 0) hidden = gather_rows(hidden, row_indices(patches));

    VisionInputs inputs{.pictures = pictures};
    const Shape table{1, 1, spec_.has_fixed_size() ? 0 : patches, spec_.width / spec_.heads};
    const Tensor angles = empty("cat", table.with(-1, table[-1] * 3 / 2), DType::fp32);
    inputs.rotary = {empty("cos", table, DType::fp32), empty("sin", table, DType::fp32)};
    for (Count i = 0; i < spec_.depth; ++i) {
      const bool has_windows = spec_.window > 0 && std::ranges::count(spec_.full_attention_blocks, i) == 0;
      const Count side = has_windows ? std::min(spec_.window, pictures.side) : pictures.side;
      inputs.segment = side * side;
      hidden = (*blocks_[i])(hidden, inputs);
      if (std::ranges::count(spec_.deepstack_blocks, i) == 0) continue;
      output.deepstack.push_back(merge(deepstack_[output.deepstack.size()], hidden));
    }
    output.last_hidden = last_norm_ != nullptr ? (*last_norm_)(hidden) : hidden;
    if (last_norm_ != nullptr) return output.last_hidden;
    const Tensor merged = merge(merger_, hidden);
    return spec_.window > 0 ? gather_rows(merged, row_indices(merged.size(0))) : merged;
  });
  if (last_norm_ != nullptr) output.tokens = pool(output.tokens);
  return output;
}

// Each patch's lies between those of four neighbours (modeling_qwen3_vl.py, Qwen3VLVisionModel.forward).
Tensor VisionTower::interpolate_positions(Count patches) const {
  const auto neighbours = [&] { return (*positions_)(empty("arange", {4, patches}, DType::int64)); };
  if (runtime().behaviour.tower_sums_positions_in_fp32) {
    const Tensor weights = empty("weights", {4, patches, 1}, DType::fp32);
    return reshape(sum(mul({neighbours(), weights}), 0), {patches, spec_.width});
  }
  const Tensor weighted = mul_scalar(neighbours());
  return add({add({select(weighted, 0), select(weighted, 0)}), select(weighted, 0)});
}

// Mirrors modeling_qwen2_vl.py, PatchEmbed.forward, or the convolution in SiglipVisionEmbeddings.forward.
Tensor VisionTower::embed(const Tensor& pixels, Count patches) const {
  return patch_embed_->call(pixels, [&](const Tensor& input) {
    Tensor embedded = (*convolution_)(input, {patches, spec_.width});
    if (input_requires_grad && spec_.has_input_hook) embedded.set_requires_grad();
    return embedded;
  });
}

// Mirrors modeling_qwen2_vl.py, PatchMerger.forward.
Tensor VisionTower::merge(const Merger& merger, const Tensor& hidden) const {
  return merger.scope->call(hidden, [&](const Tensor& input) {
    const Shape merged{input.numel() / merged_width(), merged_width()};
    const Tensor normed = (*merger.norm)(merger.normalizes_merged ? reshape(input, merged) : input);
    return (*merger.mlp)(reshape(normed, merged), nullptr);
  });
}

// Mirrors modeling_gemma3.py, Gemma3MultiModalProjector.forward.
Tensor VisionTower::pool(const Tensor& hidden) const {
  return merger_.scope->call(hidden, [&](const Tensor& input) {
    const Tensor by_channel = clone(input);
    const Tensor pooled = empty("avg_pool2d", {input.numel() / merged_width(), spec_.width}, input.dtype());
    on_backward(pooled, {by_channel}, {by_channel},
                [](const Node& node, const Tensor&) { return like_inputs("avg_pool2d_backward", node); });
    return to(linear((*merger_.norm)(pooled), merger_.scope->own_parameters().front()->tensor, {}), input.dtype());
  });
}

}  // namespace memplan
