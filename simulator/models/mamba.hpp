#pragma once

#include "model_specs/families/model.hpp"
#include "simulator/models/layer_parts.hpp"
#include "simulator/models/layers.hpp"

namespace memplan {

// Mirrors transformers' modeling_nemotron_h.py, NemotronHMamba2Mixer.
class Mamba final : public TokenMixer {
 public:
  Mamba(Module& parent, const ModelSpec& model, const MambaSpec& spec);

  Tensor operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const override;

 private:
  Tensor in_pytorch(const Tensor& projected, const BatchShape& batch, std::vector<Tensor>& variables) const;
  Tensor with_kernels(const Tensor& projected) const;
  Tensor convolve(const Tensor& mixed) const;
  Tensor normalize(const Tensor& states, const Tensor& gate) const;
  Count width() const { return spec_.heads * spec_.head_dim; }
  Count mixed_width() const { return width() + 2 * spec_.groups * spec_.state; }

  const MambaSpec& spec_;
  Convolution conv1d_;
  Linear in_proj_;
  Module norm_;
  Linear out_proj_;
};

}  // namespace memplan
