#pragma once

#include <array>
#include <memory>
#include <vector>

#include "simulator/models/batch.hpp"
#include "simulator/models/module.hpp"
#include "simulator/models/positions.hpp"

namespace memplan {

// The keys and values that one layer lends to later ones.
struct LentStates {
  Tensor key;
  Tensor value;
};

// What a forward pass collects from its layers.
struct Collected {
  bool keeps_kv_cache = false;
  bool keeps_router_logits = false;
  std::vector<Tensor> kv_cache;
  std::vector<Tensor> tower_outputs;
  std::vector<Tensor> router_logits;
  std::vector<Tensor> hidden_states;
  std::array<LentStates, 2> lent;  // of the full and the sliding layers
  Tensor embeddings;               // that the caller has made, and holds until the pass ends
};

// A decoder layer's keyword arguments.
struct LayerInputs {
  BatchShape batch;
  Tensor mask;
  RotaryTables rotary;             // unless each layer has its own
  Collected* collected = nullptr;  // none in a recomputation

  Tensor own_embeddings;  // where each layer has some
  LentStates borrowed;
  // Stands for the dict through which the states are lent, which lives as long as any layer's checkpoint does.
  std::shared_ptr<std::array<LentStates, 2>> lending;

  // As a wrapper passes them on, which may be in a recomputation.
  LayerInputs again() const {
    LayerInputs copy = *this;
    if (runtime().in_backward) copy.collected = nullptr;
    return copy;
  }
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
