#pragma once

#include <vector>

#include "simulator/models/batch.hpp"
#include "simulator/models/module.hpp"
#include "simulator/models/positions.hpp"

namespace memplan {

// What a forward pass collects from its layers.
struct Collected {
  bool keeps_kv_cache = false;
  bool keeps_router_logits = false;
  std::vector<Tensor> kv_cache;
  std::vector<Tensor> tower_outputs;
  std::vector<Tensor> router_logits;
  std::vector<Tensor> hidden_states;
  Tensor embeddings;  // that the caller has made, and holds until the pass ends
};

// A decoder layer's keyword arguments.
struct LayerInputs {
  BatchShape batch;
  Tensor mask;
  RotaryTables rotary;             // unless each layer has its own
  Collected* collected = nullptr;  // none in a recomputation

  bool caches() const { return collected != nullptr && collected->keeps_kv_cache; }
};

// The first half of a decoder layer. Eager attention also returns its probabilities, in `weights`.
class TokenMixer : public Module {
 public:
  using Module::Module;
  virtual Tensor operator()(const Tensor& hidden, const LayerInputs& inputs, Tensor& weights) const = 0;
};

// The second half.
class FeedForward : public Module {
 public:
  using Module::Module;
  virtual Tensor operator()(const Tensor& x, Collected* collected) const = 0;
};

}  // namespace memplan
