#pragma once

#include "simulator/models/towers/block.hpp"

namespace memplan {

// An encoder of sound with its projector. It takes [positions, 2 × mel bins], and returns the decoder's tokens.
class AudioTower : public Module {
 public:
  using Module::Module;

  virtual Tensor operator()(const Tensor& features) const = 0;
};

AudioTower* add_audio_tower(Module& parent, const ModelSpec& model, Attention kind);

}  // namespace memplan
