#include "simulator/models/decoder_layer.hpp"

#include "simulator/models/experts.hpp"
#include "simulator/models/self_attention.hpp"
#include "simulator/operators/elementwise.hpp"
#include "support/overloaded.hpp"

namespace memplan {

DecoderLayer::DecoderLayer(Module& parent, Count index, const ModelSpec& model, Kernels kernels)
    : Block(parent, model.names.layers + ('.' + std::to_string(index))),
      residual_dropout_(model.layers[index].residual_dropout) {
  const LayerSpec& spec = model.layers[index];
  const Overloaded make_mixer{[&](const AttentionSpec& attention) -> TokenMixer* {
                                if (attention.latent) {
                                  return make<LatentAttention>(model, attention, spec.norm, kernels.attention);
                                }
                                return make<SelfAttention>(model, attention, spec.norm, kernels.attention);
                              },
                              [&](const DeltaRuleSpec& rule) -> TokenMixer* {
                                return make<GatedDeltaNet>(model.hidden_size, rule, kernels.delta_rule);
                              }};
  const Overloaded make_feed_forward{
      [&](const MlpSpec& mlp) -> FeedForward* {
        // Liger's own class is built without a bias.
        const bool has_bias = mlp.has_bias && (!model.liger.mlp || model.liger.patches_built_model);
        return make<GatedMlp>("mlp", model.names, model.hidden_size, mlp.width, has_bias,
                              gating_of(model, model.liger.mlp));
      },
      [&](const ExpertsSpec& experts) -> FeedForward* { return make<SparseMoe>(model, experts); }};
  const auto norm = [&](const char* name) {
    return name != nullptr ? make<Norm>(name, model.hidden_size, spec.norm, model.liger, model.fused.norms) : nullptr;
  };

  mixer_ = std::visit(make_mixer, spec.mixer);
  mlp_ = std::visit(make_feed_forward, spec.feed_forward);
  first_norm_ = norm(model.names.first_norm);
  second_norm_ = norm(model.names.second_norm);
  mixer_output_norm_ = norm(model.names.attention_output_norm);
  mlp_output_norm_ = norm(model.names.mlp_output_norm);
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

Block::Forward DecoderLayer::mixer_again(const LayerInputs& inputs) const {
  return [this, inputs](const Tensor& x, const Tensor&) {
    Tensor weights;
    return (*mixer_)(x, {inputs.batch, inputs.mask, inputs.rotary, runtime().in_backward ? nullptr : inputs.collected},
                     weights);
  };
}

Block::Forward DecoderLayer::mlp_again(Collected* collected) const {
  return [this, collected](const Tensor& x, const Tensor&) {
    return (*mlp_)(x, runtime().in_backward ? nullptr : collected);
  };
}

Tensor DecoderLayer::forward(const Tensor& hidden, const LayerInputs& inputs) const {
  return call_once(hidden, [&](const Tensor& input) {
    Tensor attention_weights;
    // A part that is wrapped may run again later, so it then owns its inputs.
    const bool wraps = wrapper_of_parts != nullptr && runtime().grad_enabled;
    const auto normed = [&](const Norm* norm, const Tensor& x) {
      if (!wraps) return (*norm)(x);
      return wrapper_of_parts([norm](const Tensor& y, const Tensor&) { return (*norm)(y); }, x, {});
    };
    Tensor x = normed(first_norm_, input);
    // Attention gets its input by keyword, so its checkpoint holds that even inside the checkpoint of a whole layer.
    const auto holding = [](const Forward& forward, const Tensor& held) -> Forward {
      return [forward, held](const Tensor& y, const Tensor& mask) { return forward(y, mask); };
    };
    x = wraps ? wrapper_of_parts(holding(mixer_again(inputs), x), x, {}) : (*mixer_)(x, inputs, attention_weights);
    if (mixer_output_norm_ != nullptr) x = normed(mixer_output_norm_, x);
    x = add({input, dropout(x, residual_dropout_)});
    const Tensor residual = x;
    x = normed(second_norm_, x);
    const Wrapper& of_mlp = wraps ? wrapper_of_parts : feed_forward_wrapper;
    x = of_mlp && runtime().grad_enabled ? of_mlp(mlp_again(inputs.collected), x, {}) : (*mlp_)(x, inputs.collected);
    if (mlp_output_norm_ != nullptr) x = normed(mlp_output_norm_, x);
    return add({residual, dropout(x, residual_dropout_)});
  });
}

}  // namespace memplan
