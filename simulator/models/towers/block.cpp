#include "simulator/models/towers/block.hpp"

#include "simulator/operators/attention.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

Rotary::Kind rotation_in(VisionSpec::Kind kind) {
  if (kind == VisionSpec::Kind::pixtral) return Rotary::Kind::halves;
  return kind == VisionSpec::Kind::llama4 ? Rotary::Kind::complex : Rotary::Kind::in_fp32;
}

}  // namespace

Tensor TowerBlock::operator()(const Tensor& hidden, const TowerInputs& inputs) const {
  return enter(hidden, [&](const Tensor& input) {
    if (!is_wrapped()) return forward(input, inputs);
    return wrapper([this, inputs](const Tensor& x, const Tensor&) { return forward(x, inputs); }, input, {});
  });
}

Tensor as_tower_heads(const Tensor& states, Count heads, const TowerInputs& inputs) {
  return transpose(reshape(states, {inputs.rows, states.size(0) / inputs.rows, heads, states.size(1) / heads}), 1, 2);
}

// The second half of VisionAttention.forward (modeling_qwen2_vl.py). Newer transformers runs each segment apart and
// joins the results. The fused kernels then need as much as for one long segment, and eager attention as much as if
// every patch saw one segment's keys.
Tensor attend_in_tower(const Heads& given, const TowerInputs& inputs, Attention kind, DType dtype) {
  const Count patches = given.query.size(2);
  const TowerMask masking = runtime().behaviour.tower_mask;
  AttentionCall settings{.kind = kind, .batch = {.samples = inputs.rows}, .mask = inputs.mask, .weights_dtype = dtype};
  Heads heads = given;
  Tensor weights;
  if (inputs.segment == 0 || kind == Attention::flash) return attend(heads, settings, weights);
  if (masking != TowerMask::none) {
    settings.mask = empty("attention_mask", {1, 1, patches, patches}, kind == Attention::sdpa ? DType::boolean : dtype);
    if (kind == Attention::eager) return attend(heads, settings, weights);
    return transpose(
        sdpa(heads.query, heads.key, heads.value, settings.mask, 0, masking == TowerMask::dense_without_batch), 1, 2);
  }
  if (kind == Attention::eager) {
    heads.key = slice(heads.key, 2, inputs.segment);
    heads.value = slice(heads.value, 2, inputs.segment);
  }
  const Tensor pieces = attend(heads, settings, weights);
  weights = {};
  return clone(pieces);
}

VisionBlock::VisionBlock(Module& parent, const std::string& name, const ModelSpec& spec, Attention kind)
    : TowerBlock(parent, name),
      spec_(spec.vision.value()),
      kind_(kind),
      dtype_(spec.dtype),
      fuses_rotary_(spec.liger.tower_rotary) {
  const Count width = spec_.width;
  const VisionSpec::Names& names = spec_.names;
  if (spec_.scales_updates) {
    for (const char* scales : {"lambda_1", "lambda_2"}) add_parameter(scales, {width});
  }
  first_norm_ = make<Norm>(names.first_norm, width, spec_.norm, spec.liger);
  second_norm_ = make<Norm>(names.second_norm, width, spec_.norm, spec.liger);
  attention_ = make<Module>(names.attention);
  for (const char* role : names.projections) {
    const Count parts = names.projections.size() == 2 && projections_.empty() ? 3 : 1;
    projections_.push_back(attention_->make<Linear>(role, width, parts * width, spec_.has_biases));
  }
  if (spec_.has_gated_mlp) {
    mlp_ = make<GatedMlp>(names.mlp, ModuleNames(), width, spec_.inner_width, spec_.has_biases, Gating::plain);
  } else {
    mlp_ = make<PlainMlp>(names.mlp, names.mlp_layers, Shape{width, spec_.inner_width, width}, spec_.activation);
  }
}

Tensor VisionBlock::forward(const Tensor& hidden, const TowerInputs& inputs) const {
  return call_once(hidden, [&](const Tensor& input) {
    const auto part = [&](const auto& run, Tensor x) {
      if (wrapper_of_parts == nullptr || !runtime().grad_enabled) return run(std::move(x));
      return wrapper_of_parts([run](const Tensor& y, const Tensor&) { return run(y); }, x, {});
    };
    const auto attention = [this, inputs](const Tensor& y) {
      return attention_->call(y, [&](const Tensor& normed) {
        const Heads heads = project(normed, inputs);
        return (*projections_.back())(
            contiguous(reshape(attend_in_tower(heads, inputs, kind_, dtype_), normed.shape())));
      });
    };
    Tensor x = part(attention, part([this](const Tensor& y) { return (*first_norm_)(y); }, input));
    if (spec_.scales_updates) x = mul({tensor(0), x});
    x = add({input, x});
    Tensor update = part([this](const Tensor& y) { return (*mlp_)(y, nullptr); },
                         part([this](const Tensor& y) { return (*second_norm_)(y); }, x));
    if (spec_.scales_updates) update = mul({tensor(1), update});
    return add({x, std::move(update)});
  });
}

// The first half of VisionAttention.forward, or of SiglipAttention.forward.
Heads VisionBlock::project(const Tensor& x, const TowerInputs& inputs) const {
  const auto projected = [&](std::size_t i) { return (*projections_[i])(x); };
  const std::vector<Tensor> parts = projections_.size() == 2
                                        ? split(projected(0), -1, {spec_.width, spec_.width, spec_.width})
                                        : std::vector{projected(0), projected(1), projected(2)};
  const auto as_heads = [&](std::size_t i) { return as_tower_heads(parts[i], spec_.heads, inputs); };
  Heads heads{as_heads(0), as_heads(1), as_heads(2)};
  if (!inputs.rotary.cos) return heads;
  if (fuses_rotary_) {  // liger_kernel/transformers/rope.py, liger_rotary_pos_emb_vision
    const std::array wide = {liger_rotate(to(heads.query, DType::fp32)), liger_rotate(to(heads.key, DType::fp32))};
    return {to(wide[0], heads.query.dtype()), to(wide[1], heads.key.dtype()), heads.value};
  }
  rotate(heads.query, heads.key, inputs.rotary, {.kind = rotation_in(spec_.kind)});
  return heads;
}

}  // namespace memplan
