#pragma once

#include "model_specs/families/model.hpp"
#include "simulator/models/attend.hpp"
#include "simulator/models/mlp.hpp"

namespace memplan {

struct TowerInputs {
  Count rows = 1;     // into which the positions fall, where each picture is a row of its own
  Count segment = 0;  // positions that attend to each other, if that is less than a row
  Tensor mask;
  RotaryTables rotary;
};

// A layer of an encoder. It takes [positions, width].
class TowerBlock : public Block {
 public:
  using Block::Block;

  Tensor operator()(const Tensor& hidden, const TowerInputs& inputs) const;

 private:
  virtual Tensor forward(const Tensor& hidden, const TowerInputs& inputs) const = 0;
};

// [rows, heads, positions, head_dim]
Tensor as_tower_heads(const Tensor& states, Count heads, const TowerInputs& inputs);

// Returns [rows, positions, heads, head_dim].
Tensor attend_in_tower(const Heads& given, const TowerInputs& inputs, Attention kind, DType dtype);

// Mirrors transformers' modeling_qwen2_vl.py, Qwen2VLVisionBlock, and modeling_siglip.py, SiglipEncoderLayer, which
// most towers follow.
class VisionBlock final : public TowerBlock {
 public:
  VisionBlock(Module& parent, const std::string& name, const ModelSpec& spec, Attention kind);

 private:
  Tensor forward(const Tensor& hidden, const TowerInputs& inputs) const override;
  Heads project(const Tensor& x, const TowerInputs& inputs) const;

  const VisionSpec& spec_;
  Attention kind_;
  DType dtype_;
  bool fuses_rotary_;
  Norm* first_norm_ = nullptr;
  Norm* second_norm_ = nullptr;
  Module* attention_ = nullptr;
  std::vector<const Linear*> projections_;  // the last is the output's
  FeedForward* mlp_ = nullptr;
};

}  // namespace memplan
