#include "simulator/models/decoder_layer.hpp"

#include "simulator/models/experts.hpp"
#include "simulator/models/latent_attention.hpp"
#include "simulator/models/mamba.hpp"
#include "simulator/models/self_attention.hpp"
#include "simulator/models/sharing_attention.hpp"
#include "simulator/models/unusual_experts.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"
#include "support/overloaded.hpp"

namespace memplan {

DecoderLayer::DecoderLayer(Module& parent, Count index, const ModelSpec& model, Kernels kernels)
    : Block(parent, model.names.layers + ('.' + std::to_string(index))), spec_(model.layers[index]) {
  const LayerSpec& spec = spec_;
  const Overloaded make_mixer{[&](const AttentionSpec& attention) -> TokenMixer* {
                                if (attention.sharing) return make<SharingAttention>(model, index, kernels.attention);
                                if (attention.latent) {
                                  return make<LatentAttention>(model, attention, spec.norm, kernels.attention);
                                }
                                return make<SelfAttention>(model, attention, spec.norm, kernels.attention);
                              },
                              [&](const DeltaRuleSpec& rule) -> TokenMixer* {
                                return make<GatedDeltaNet>(model.hidden_size, rule, kernels.delta_rule);
                              },
                              [&](const MambaSpec& mamba) -> TokenMixer* { return make<Mamba>(model, mamba); },
                              [](Absent) -> TokenMixer* { return nullptr; }};
  const Overloaded make_feed_forward{[&](const MlpSpec& mlp) -> FeedForward* {
                                       if (!mlp.is_gated) {
                                         return make<UngatedMlp>(model.names.mlp, model.hidden_size, mlp.width);
                                       }
                                       // Liger's own class is built without a bias.
                                       const bool has_bias =
                                           mlp.has_bias && (!model.liger.mlp || model.liger.patches_built_model);
                                       return make<GatedMlp>(model.names.mlp, model.names, model.hidden_size, mlp.width,
                                                             has_bias, gating_of(model, model.liger.mlp));
                                     },
                                     [&](const ExpertsSpec& experts) -> FeedForward* {
                                       if (experts.router == ExpertsSpec::Router::scaled) {
                                         return make<ExpertsBesideMlp>(model, experts);
                                       }
                                       if (experts.router == ExpertsSpec::Router::dense) {
                                         return make<DenselyRunExperts>(model, experts);
                                       }
                                       return make<SparseMoe>(model, experts);
                                     },
                                     [](Absent) -> FeedForward* { return nullptr; }};
  const auto norm = [&](const char* name) {
    return name != nullptr ? make<Norm>(name, model.hidden_size, spec.norm, model.liger, model.fused.norms) : nullptr;
  };

  mixer_ = std::visit(make_mixer, spec.mixer);
  mlp_ = std::visit(make_feed_forward, spec.feed_forward);
  if (mixer_ != nullptr) first_norm_ = norm(model.names.first_norm);
  if (mlp_ != nullptr) second_norm_ = norm(model.names.second_norm);
  mixer_output_norm_ = norm(model.names.attention_output_norm);
  mlp_output_norm_ = norm(model.names.mlp_output_norm);
  if (model.layer_embeddings.width > 0) embedding_gate_ = make<LayerEmbeddingGate>(model);
}

Tensor DecoderLayer::operator()(const Tensor& hidden, const LayerInputs& inputs) const {
  if (!is_wrapped()) return enter(hidden, [&](const Tensor& x) { return forward(x, inputs); });
  LayerInputs kept = inputs;
  // The one other argument that goes by position, and so through a checkpoint.
  Tensor LayerInputs::*const second = embedding_gate_ != nullptr ? &LayerInputs::own_embeddings : &LayerInputs::mask;
  const bool has_second = embedding_gate_ != nullptr || runtime().behaviour.masks_are_additive;
  const Tensor argument = has_second ? std::exchange(kept.*second, {}) : Tensor();
  const auto run = [this, kept, second](const Tensor& x, const Tensor& given) {
    LayerInputs all = kept.again();
    if (given) all.*second = given;
    return forward(x, all);
  };
  return enter(hidden, [&](const Tensor& x) { return wrapper(run, x, argument); });
}

Block::Forward DecoderLayer::mixer_again(const LayerInputs& inputs) const {
  return [this, inputs](const Tensor& x, const Tensor&) {
    Tensor weights;
    return (*mixer_)(x, inputs.again(), weights);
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
      if (norm == nullptr) return x;
      // modeling_nemotron_h.py, NemotronHBlock.forward.
      if (!wraps && (mixer_ == nullptr || mlp_ == nullptr)) {
        return (*norm)(to(x, norm->own_parameters().front()->tensor.dtype()));
      }
      if (!wraps) return (*norm)(x);
      return wrapper_of_parts([norm](const Tensor& y, const Tensor&) { return (*norm)(y); }, x, {});
    };
    // Attention gets its input by keyword, so its checkpoint holds that even inside the checkpoint of a whole layer.
    const auto holding = [](const Forward& forward, const Tensor& held) -> Forward {
      return [forward, held](const Tensor& y, const Tensor& mask) { return forward(y, mask); };
    };
    const auto as_update = [&](const Tensor& x) {
      return spec_.scales_updates ? mul_scalar(x) : dropout(x, spec_.residual_dropout);
    };
    Tensor x = normed(first_norm_, input);
    if (mixer_ != nullptr) {
      x = wraps ? wrapper_of_parts(holding(mixer_again(inputs), x), x, {}) : (*mixer_)(x, inputs, attention_weights);
      x = normed(mixer_output_norm_, x);
      x = add({input, as_update(x)});
    }
    if (mlp_ == nullptr) return x;
    Tensor residual = x;
    x = normed(second_norm_, x);
    const Wrapper& of_mlp = wraps ? wrapper_of_parts : feed_forward_wrapper;
    x = of_mlp && runtime().grad_enabled ? of_mlp(mlp_again(inputs.collected), x, {}) : (*mlp_)(x, inputs.collected);
    x = normed(mlp_output_norm_, x);
    x = add({residual, as_update(x)});
    if (embedding_gate_ != nullptr) {
      residual = {};
      x = (*embedding_gate_)(x, inputs.own_embeddings);
    }
    return spec_.scales_output ? scale_in_place(x) : x;
  });
}

}  // namespace memplan
