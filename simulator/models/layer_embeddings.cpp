#include "simulator/models/layer_embeddings.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {

LayerEmbeddings::LayerEmbeddings(Module& decoder, const ModelSpec& model)
    : Module(decoder, ""),
      width_(model.layer_embeddings.width),
      table_(*this, "embed_tokens_per_layer", model.layer_embeddings.vocabulary, model.depth() * width_),
      projection_(*this, "per_layer_model_projection", model.hidden_size, model.depth() * width_),
      norm_(*this, "per_layer_projection_norm", width_, model.final_norm, model.liger) {
  table_.scales_output = true;
}

Tensor LayerEmbeddings::project(const Tensor& embeddings, const Tensor& looked_up) const {
  const Shape by_layer{embeddings.size(0), embeddings.size(1), looked_up.size(2) / width_, width_};
  Tensor projected = reshape(mul_scalar(projection_(embeddings)), by_layer);
  projected = norm_(projected);
  return mul_scalar(add({projected, reshape(looked_up, by_layer)}));
}

LayerEmbeddingGate::LayerEmbeddingGate(Module& layer, const ModelSpec& model)
    : Module(layer, ""),
      gate_(*this, "per_layer_input_gate", model.hidden_size, model.layer_embeddings.width),
      projection_(*this, "per_layer_projection", model.layer_embeddings.width, model.hidden_size),
      norm_(*this, "post_per_layer_input_norm", model.hidden_size, model.final_norm, model.liger) {}

Tensor LayerEmbeddingGate::operator()(const Tensor& hidden, const Tensor& own_embeddings) const {
  Tensor x = mul({gelu(gate_(hidden)), own_embeddings});
  x = projection_(x);
  x = norm_(x);
  return add({hidden, x});
}

}  // namespace memplan
