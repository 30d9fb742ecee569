#include "simulator/models/decoder_layer.hpp"

#include "simulator/models/experts.hpp"
#include "simulator/models/self_attention.hpp"
#include "simulator/operators/elementwise.hpp"

namespace memplan {

DecoderLayer::DecoderLayer(Module& parent, Count index, const ModelSpec& spec, Kernels kernels)
    : Block(parent, spec.names.layers + ('.' + std::to_string(index))), residual_dropout_(spec.residual_dropout) {
  if (spec.layer_kinds[index] == LayerKind::linear) {
    mixer_ = make<GatedDeltaNet>(spec, kernels.delta_rule);
  } else if (spec.latent) {
    mixer_ = make<LatentAttention>(spec, kernels.attention);
  } else {
    mixer_ = make<SelfAttention>(spec, kernels.attention);
  }
  if (spec.experts && index >= spec.experts->first_layer) {
    mlp_ = make<SparseMoe>(spec);
  } else {
    const bool has_bias = spec.has_mlp_bias && !spec.liger.mlp;  // Liger's class is built without
    mlp_ = make<GatedMlp>("mlp", spec.names, spec.hidden_size, spec.intermediate_size, has_bias,
                          gating_of(spec, spec.liger.mlp));
  }
  const auto norm = [&](const char* name) {
    return name != nullptr ? make<Norm>(name, spec.hidden_size, spec) : nullptr;
  };
  first_norm_ = norm(spec.names.first_norm);
  second_norm_ = norm(spec.names.second_norm);
  mixer_output_norm_ = norm(spec.names.attention_output_norm);
  mlp_output_norm_ = norm(spec.names.mlp_output_norm);
}

Tensor DecoderLayer::operator()(const Tensor& hidden, const LayerInputs& inputs) const {
  if (!is_wrapped()) return enter(hidden, [&](const Tensor& x) { return forward(x, inputs); });
  LayerInputs kept = inputs;
  const Tensor argument = runtime().behaviour.masks_are_additive ? std::exchange(kept.mask, {}) : Tensor();
  const auto run = [this, kept](const Tensor& x, const Tensor& mask) {
    return forward(
        x, {kept.batch, mask ? mask : kept.mask, kept.rotary, runtime().in_backward ? nullptr : kept.collected});
  };
  return enter(hidden, [&](const Tensor& x) { return wrapper(run, x, argument); });
}

Tensor DecoderLayer::forward(const Tensor& hidden, const LayerInputs& inputs) const {
  return call(hidden, [&](const Tensor& input) {
    Tensor attention_weights;
    Tensor x = (*first_norm_)(input);
    x = (*mixer_)(x, inputs, attention_weights);
    if (mixer_output_norm_ != nullptr) x = (*mixer_output_norm_)(x);
    x = add({input, dropout(x, residual_dropout_)});
    const Tensor residual = x;
    x = (*second_norm_)(x);
    x = (*mlp_)(x, inputs.collected);
    if (mlp_output_norm_ != nullptr) x = (*mlp_output_norm_)(x);
    return add({residual, dropout(x, residual_dropout_)});
  });
}

}  // namespace memplan
