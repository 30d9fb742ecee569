#include "simulator/models/layers.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/fused.hpp"
#include "simulator/operators/liger.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

Tensor inverse_rms(const Tensor& wide) { return rsqrt(add_scalar(mean(square(wide)))); }

Tensor rms_norm(const Tensor& input, const Tensor& weight, NormKind kind) {
  if (kind == NormKind::fp32_variance) {
    const Tensor scales = inverse_rms(to(input, DType::fp32));
    return mul({weight, to(mul({input, scales}), input.dtype())});
  }
  Tensor hidden = to(input, DType::fp32);
  hidden = mul({hidden, inverse_rms(hidden)});
  if (kind == NormKind::unweighted) return to(hidden, input.dtype());
  if (kind == NormKind::rms) return mul({weight, to(hidden, input.dtype())});
  if (kind == NormKind::fp32_weighting) return to(mul({weight, hidden}), input.dtype());
  hidden = mul({hidden, add_scalar(to(weight, DType::fp32))});
  return to(hidden, input.dtype());
}

}  // namespace

Linear::Linear(Module& parent, const std::string& name, Count in, Count out, bool has_bias)
    : Module(parent, name), shape_{out, in} {
  add_parameter("weight", shape_);
  if (has_bias) add_parameter("bias", {out});
}

Linear::Linear(Module& parent, const std::string& name, Parameter& tied_weight)
    : Module(parent, name), shape_(tied_weight.tensor.shape()) {
  share_parameter(tied_weight);
}

Tensor Linear::base(const Tensor& x) const {
  return call(x, [&](const Tensor& input) {
    if (quantized) return quantized_linear(input, *quantized, bias());
    if (parallel) return parallel_linear(input, weight(), bias(), *parallel);
    Tensor matrix = weight();
    if (normalizes_weight) matrix = mul({matrix, sum(matrix, -1)});
    const Tensor output = linear(input, matrix, bias());
    return upcasts_output ? to(output, DType::fp32) : output;
  });
}

Embedding::Embedding(Module& parent, const std::string& name, Count vocabulary, Count width) : Module(parent, name) {
  add_parameter("weight", {vocabulary, width});
}

Tensor Embedding::operator()(const Tensor& ids) const {
  return call(ids, [&](const Tensor& input) {
    Tensor output = embedding(input, weight());
    if (scales_output) output = mul_scalar(output);
    if (adapter && !runtime().adapters_are_off) output = adapter(input, output);
    if (output_requires_grad) output.set_requires_grad();
    if (adds_noise && runtime().training) output = add({output, empty_like("uniform", output)});
    return output;
  });
}

Convolution::Convolution(Module& parent, const std::string& name, const Shape& kernel, bool has_bias)
    : Module(parent, name) {
  add_parameter("weight", kernel);
  if (has_bias) add_parameter("bias", {kernel[0]});
}

Tensor Convolution::operator()(const Tensor& x, const Shape& result) const {
  return call(x, [&](const Tensor& input) { return convolution(input, weight(), bias(), result); });
}

Norm::Norm(Module& parent, const std::string& name, Count width, NormKind kind, LigerParts liger, bool is_fused)
    : Module(parent, name), kind_(kind), liger_(liger), is_fused_(is_fused) {
  if (kind == NormKind::fp32_weighting && !runtime().behaviour.family_weighs_norms_in_fp32) kind_ = NormKind::rms;
  if (kind != NormKind::unweighted) add_parameter("weight", {width});
  if (kind == NormKind::layer) add_parameter("bias", {width});
}

Tensor Norm::operator()(const Tensor& x) const {
  return call(x, [&](const Tensor& input) {
    if (kind_ == NormKind::layer) {
      return liger_.layer_norms ? liger_norm(input, weight(), bias(), true) : layer_norm(input, weight(), bias());
    }
    if (kind_ == NormKind::unweighted) return rms_norm(input, {}, kind_);
    if (is_fused_) return fused_rms_norm(input, weight());
    return liger_.norms ? liger_norm(input, weight(), {}, liger_.norm_keeps_gradient)
                        : rms_norm(input, weight(), kind_);
  });
}

}  // namespace memplan
