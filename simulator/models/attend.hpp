#pragma once

#include "model_specs/families/model.hpp"
#include "simulator/models/layer_parts.hpp"

namespace memplan {

// transformers' attention functions, which every attention module calls.

struct Heads {  // [batch, heads, length, head_dim]
  Tensor query;
  Tensor key;
  Tensor value;
};

struct AttentionCall {
  Attention kind = Attention::sdpa;
  BatchShape batch;
  Tensor mask;
  Count window = 0;
  double dropout_rate = 0;
  DType weights_dtype = DType::bf16;
  SoftmaxKind softmax = SoftmaxKind::in_fp32;
  bool caps_scores = false;
  bool repeats_heads = false;         // whatever the kernel could take
  const ModelSpec* engine = nullptr;  // if Transformer Engine attends
  Tensor sinks;
};

// Heads that are too wide for FlashAttention-2 go to SDPA, in a job that mixes the two.
Attention kernel_for(const AttentionSpec& spec, Attention kind);

AttentionCall call_for(const ModelSpec& model, const AttentionSpec& spec, Attention kind, const LayerInputs& inputs);

// From [batch, length, heads, head_dim] to [batch, length, heads × head_dim].
Tensor joined_heads(const Tensor& output);

// Returns [batch, length, heads, head_dim]. It replaces `heads` with any repeated or cast copies that it makes.
Tensor attend(Heads& heads, const AttentionCall& call, Tensor& weights);

// Mirrors cache_utils.py, DynamicLayer.update. With `copies`, the cache joins the keys and values to empty tensors,
// which copies them.
void update_cache(Heads& heads, const LayerInputs& inputs, bool copies);

}  // namespace memplan
