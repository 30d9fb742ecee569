#pragma once

#include "simulator/models/gated_delta_net.hpp"
#include "simulator/models/layer_embeddings.hpp"

namespace memplan {

struct Kernels {
  Attention attention = Attention::sdpa;
  DeltaRuleKernels delta_rule = DeltaRuleKernels::none;
};

class DecoderLayer final : public Block {
 public:
  DecoderLayer(Module& parent, Count index, const ModelSpec& model, Kernels kernels);
  Tensor operator()(const Tensor& hidden, const LayerInputs& inputs) const;
  const Module& mixer() const { return *mixer_; }

  Wrapper feed_forward_wrapper;  // for a checkpoint around that half alone

 private:
  Tensor forward(const Tensor& hidden, const LayerInputs& inputs) const;
  Forward mixer_again(const LayerInputs& inputs) const;
  Forward mlp_again(Collected* collected) const;

  const LayerSpec& spec_;
  TokenMixer* mixer_ = nullptr;
  FeedForward* mlp_ = nullptr;
  Norm* first_norm_ = nullptr;
  Norm* second_norm_ = nullptr;
  Norm* mixer_output_norm_ = nullptr;
  Norm* mlp_output_norm_ = nullptr;
  LayerEmbeddingGate* embedding_gate_ = nullptr;
};

}  // namespace memplan
