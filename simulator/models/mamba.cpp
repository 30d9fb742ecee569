#include "simulator/models/mamba.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/state_space.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {

Mamba::Mamba(Module& parent, const ModelSpec& model, const MambaSpec& spec)
    : TokenMixer(parent, model.names.attention),
      spec_(spec),
      conv1d_(*this, "conv1d", {mixed_width(), 1, spec.kernel}, spec.has_convolution_bias),
      in_proj_(*this, "in_proj", model.hidden_size, width() + mixed_width() + spec.heads),
      norm_(*this, "norm"),
      out_proj_(*this, "out_proj", width(), model.hidden_size) {
  for (const char* name : {"dt_bias", "A_log", "D"}) add_parameter(name, {spec.heads});
  norm_.add_parameter("weight", {width()});
}

Tensor Mamba::operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& /*weights*/) const {
  return call(hidden, [&](const Tensor& input) {
    const Tensor unpadded = inputs.batch.is_padded() ? linear_map("mul", input) : input;
    const Tensor projected = in_proj_(unpadded);
    std::vector<Tensor> variables;
    const bool has_kernels = runtime().behaviour.has_mamba_kernels && runtime().device.platform == Platform::cuda;
    const Tensor output = has_kernels ? with_kernels(projected) : in_pytorch(projected, inputs.batch, variables);
    if (inputs.caches()) {
      inputs.collected->kv_cache.push_back(empty("state", {input.size(0), width(), spec_.state}, DType::fp32));
    }
    return out_proj_(to(output, input.dtype()));
  });
}

Tensor Mamba::with_kernels(const Tensor& projected) const {
  Tensor small;  // It has no data, and only leads a gradient to each of them.
  for (const Module* owner : std::array<const Module*, 3>{this, &conv1d_, &norm_}) {
    for (const Parameter* parameter : owner->own_parameters()) {
      const Tensor more = without_data({}, DType::fp32);
      on_backward(more, {parameter->tensor, small}, {},
                  [](const Node& node, const Tensor&) { return like_inputs("mamba_scan", node); });
      small = more;
    }
  }
  return fused_chunk_scan(projected, small, spec_);
}

Tensor Mamba::in_pytorch(const Tensor& projected, const BatchShape& batch, std::vector<Tensor>& variables) const {
  const Count of_groups = spec_.groups * spec_.state;
  const std::vector<Tensor> parts = split(projected, -1, {width(), mixed_width(), spec_.heads});
  Tensor mixed = convolve(parts[1]);
  if (batch.is_padded()) mixed = linear_map("mul", mixed);
  const std::vector<Tensor> streams = split(mixed, -1, {width(), of_groups, of_groups});
  const auto in_parts = [](const Tensor& x, Count count) {
    return reshape(x, {x.size(0), x.size(1), count, x.size(2) / count});
  };
  const Tensor states = chunk_scan({in_parts(streams[0], spec_.heads), add({add({parts[2], tensor(0)}), tensor(1)}),
                                    in_parts(streams[1], spec_.groups), in_parts(streams[2], spec_.groups), tensor(2)},
                                   spec_.chunk, variables);
  if (runtime().behaviour.mamba_products != MambaProducts::held) variables.clear();  // The scan is a function by then.
  return normalize(reshape(states, parts[0].shape()), parts[0]);
}

Tensor Mamba::convolve(const Tensor& mixed) const {
  const Tensor channels = transpose(mixed, 1, 2);
  const Tensor output = conv1d_(channels, channels.shape().with(-1, mixed.size(1) + spec_.kernel - 1));
  return transpose(silu(slice(output, -1, mixed.size(1))), 1, 2);
}

// NemotronHRMSNormGated.forward.
Tensor Mamba::normalize(const Tensor& states, const Tensor& gate) const {
  return norm_.call(states, [&](const Tensor& input) {
    const Tensor gated = mul({to(input, DType::fp32), silu(to(gate, DType::fp32))});
    const Tensor normed = mul({gated, rsqrt(add_scalar(mean(square(gated))))});
    return mul({norm_.own_parameters().front()->tensor, to(normed, input.dtype())});
  });
}

}  // namespace memplan
