#include "simulator/models/gated_delta_net.hpp"

#include "simulator/operators/delta_rule.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/solved_delta_rule.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// `torch.tensor_split` slices even a part that is the whole, and backward then copies its gradient.
Tensor whole_slice(const Tensor& x) {
  Tensor y = x.detach();
  on_backward(y, {x}, {}, [](const Node& node, const Tensor&) { return like_inputs("slice_backward", node); });
  return y;
}

}  // namespace

GatedDeltaNet::GatedDeltaNet(Module& parent, Count hidden_size, const DeltaRuleSpec& spec, DeltaRuleKernels kernels)
    : TokenMixer(parent, "linear_attn"), spec_(spec), kernels_(kernels) {
  const Count mixed_width = 2 * key_width() + value_width();
  const auto in_proj = [&](const char* name, Count width) { return make<Linear>(name, hidden_size, width); };
  conv1d_ = make<Convolution>("conv1d", Shape{mixed_width, 1, spec_.kernel}, false);
  if (spec_.joins_projections) {
    in_proj_ = {in_proj("in_proj_qkvz", mixed_width + value_width()), in_proj("in_proj_ba", 2 * spec_.value_heads)};
  }
  add_parameter("dt_bias", {spec_.value_heads});
  add_parameter("A_log", {spec_.value_heads});
  norm_ = make<Module>("norm");
  norm_->add_parameter("weight", {spec_.value_dim});
  out_proj_ = make<Linear>("out_proj", value_width(), hidden_size);
  if (!spec_.joins_projections) {
    in_proj_ = {in_proj("in_proj_qkv", mixed_width), in_proj("in_proj_z", value_width()),
                in_proj("in_proj_b", spec_.value_heads), in_proj("in_proj_a", spec_.value_heads)};
  }
  if (kernels == DeltaRuleKernels::convolution_too || runtime().behaviour.delta_net_calls_functions) {
    borrow_parameter(*conv1d_->own_parameters().front());
  }
}

// Both classes' forward.
Tensor GatedDeltaNet::operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& /*weights*/) const {
  return call({}, [&](const Tensor&) {
    const BatchShape& batch = inputs.batch;
    const auto as_heads = [&](const Tensor& x, Count heads) {
      return reshape(x, {batch.samples, batch.length, heads, x.size(-1) / heads});
    };
    const Behaviour& behaviour = runtime().behaviour;
    const bool blanks = batch.is_padded() && (batch.samples > 1 || behaviour.delta_net_calls_functions);
    const Tensor unpadded = blanks ? linear_map("mul", hidden) : hidden;
    Projected projected = project(unpadded);
    projected.mixed = convolve(projected.mixed);
    projected.intermediates.resize(spec_.joins_projections ? 1 : 0);
    const std::vector<Tensor> parts = split(projected.mixed, -1, {key_width(), key_width(), value_width()});
    DeltaRuleInputs rule{as_heads(parts[0], spec_.key_heads), as_heads(parts[1], spec_.key_heads),
                         as_heads(parts[2], spec_.value_heads)};
    rule.beta = sigmoid(projected.beta);
    rule.decay = mul({exp(to(tensor(1), DType::fp32)), softplus(add({to(projected.decay, DType::fp32), tensor(0)}))});
    const Count copies = behaviour.delta_rule_takes_grouped_heads ? 1 : spec_.value_heads / spec_.key_heads;
    for (Tensor* x : {&rule.query, &rule.key}) *x = repeat_interleave(*x, 2, copies);
    const bool splits = behaviour.delta_net_splits_sequence;
    for (Tensor* x : {&rule.query, &rule.key, &rule.value}) *x = splits ? whole_slice(*x) : *x;
    Tensor output = apply_rule(rule);
    const Tensor part = splits ? output : Tensor();
    if (splits) output = clone(part);
    if (inputs.caches()) {
      inputs.collected->kv_cache.push_back(empty("state", {batch.samples, value_width(), spec_.key_dim}, DType::fp32));
    }
    const Shape rows{output.numel() / spec_.value_dim, spec_.value_dim};
    output = normalize(reshape(output, rows), reshape(projected.gate, rows));
    return (*out_proj_)(reshape(output, {batch.samples, batch.length, value_width()}));
  });
}

Tensor GatedDeltaNet::apply_rule(const DeltaRuleInputs& inputs) const {
  if (kernels_ != DeltaRuleKernels::none) return fused_delta_rule(inputs);
  return runtime().behaviour.delta_rule_solves_triangles ? solved_delta_rule(inputs) : delta_rule_in_pytorch(inputs);
}

// Qwen3.5 has four projections. Qwen3-Next has two, which Qwen3NextGatedDeltaNet.fix_query_key_value_ordering cuts up.
GatedDeltaNet::Projected GatedDeltaNet::project(const Tensor& hidden) const {
  const auto in_proj = [&](std::size_t i) { return (*in_proj_[i])(hidden); };
  if (!spec_.joins_projections) return {in_proj(0), in_proj(1), in_proj(2), in_proj(3)};

  // Each key head's query, key, values and gates lie together.
  const Count group = value_width() / spec_.key_heads;
  const auto flat = [&](const Tensor& x) { return reshape(x, {x.size(0), x.size(1), x.size(2) * x.size(3)}); };
  const auto by_head = [&](const Tensor& x) {
    return reshape(x, {x.size(0), x.size(1), spec_.key_heads, 2 * (spec_.key_dim + group)});
  };
  const std::vector<Tensor> parts = split(by_head(in_proj(0)), -1, {spec_.key_dim, spec_.key_dim, group, group});
  const std::vector<Tensor> gates = split(in_proj(1), -1, {spec_.value_heads, spec_.value_heads});
  const std::array copies = {flat(parts[2]), flat(parts[3]), flat(parts[0]), flat(parts[1])};
  return {cat({cat({copies[2], copies[3]}), copies[0]}),
          copies[1],
          gates[0],
          gates[1],
          {parts[0], copies[0], copies[2], copies[3]}};
}

Tensor GatedDeltaNet::convolve(const Tensor& mixed) const {
  if (kernels_ == DeltaRuleKernels::convolution_too) return fused_causal_convolution(mixed, conv1d_->weight());
  const Tensor channels = transpose(mixed, 1, 2);
  const Count length = mixed.size(1);
  const Shape padded = channels.shape().with(-1, length + spec_.kernel - 1);
  if (!runtime().behaviour.delta_net_calls_functions) {
    return transpose(silu(slice((*conv1d_)(channels, padded), -1, length)), 1, 2);
  }
  const Tensor& kernel = conv1d_->own_parameters().front()->tensor;
  const Tensor output = slice(convolution(to(channels, kernel.dtype()), kernel, {}, padded), -1, length);
  return transpose(silu(output), 1, 2);
}

// Mirrors Qwen3NextRMSNormGated.forward, or flash-linear-attention's fused kernel in its place.
Tensor GatedDeltaNet::normalize(const Tensor& states, const Tensor& gate) const {
  return norm_->call(states, [&](const Tensor& input) {
    const Tensor& scale = norm_->own_parameters().front()->tensor;
    if (kernels_ != DeltaRuleKernels::none && !runtime().behaviour.delta_net_calls_functions) {
      return fused_gated_norm(input, gate, scale);
    }
    Tensor x = to(input, DType::fp32);
    x = mul({x, rsqrt(add_scalar(mean(square(x))))});
    x = mul({scale, to(x, input.dtype())});
    x = mul({x, silu(to(gate, DType::fp32))});
    return to(x, input.dtype());
  });
}

}  // namespace memplan
