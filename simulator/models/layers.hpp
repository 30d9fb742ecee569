#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "model_specs/families/blocks.hpp"
#include "simulator/models/module.hpp"
#include "simulator/operators/parallel.hpp"
#include "simulator/operators/quantized.hpp"

namespace memplan {

class Linear : public Module {
 public:
  // Takes over the layer's forward pass, as PEFT's wrappers do.
  struct Adapter {
    virtual ~Adapter() = default;
    virtual void initialize() const = 0;
    virtual Tensor operator()(const Tensor& x) const = 0;
  };

  Linear(Module& parent, const std::string& name, Count in, Count out, bool has_bias = false);
  Linear(Module& parent, const std::string& name, Parameter& tied_weight);

  Tensor operator()(const Tensor& x) const { return adapter ? (*adapter)(x) : base(x); }
  Tensor base(const Tensor& x) const;
  Count in_features() const { return shape_[1]; }
  Count out_features() const { return shape_[0]; }
  using Module::bias;
  using Module::weight;

  std::unique_ptr<Adapter> adapter;
  std::optional<QuantizedWeight> quantized;
  std::optional<ParallelLinear> parallel;
  bool upcasts_output = false;  // A hook casts the result to fp32.
  bool normalizes_weight = false;

 private:
  Shape shape_;
};

class Embedding : public Module {
 public:
  Embedding(Module& parent, const std::string& name, Count vocabulary, Count width);
  Tensor operator()(const Tensor& ids) const;

  using Module::weight;

  std::function<Tensor(const Tensor& ids, const Tensor& output)> adapter;  // returns the changed output
  bool scales_output = false;
  bool output_requires_grad = false;  // transformers' `enable_input_require_grads`
  bool adds_noise = false;            // NEFTune
};

class Convolution : public Module {
 public:
  Convolution(Module& parent, const std::string& name, const Shape& kernel, bool has_bias);
  Tensor operator()(const Tensor& x, const Shape& result) const;
  using Module::weight;
};

class Norm : public Module {
 public:
  Norm(Module& parent, const std::string& name, Count width, NormKind kind, LigerParts liger = {},
       bool is_fused = false);

  Tensor operator()(const Tensor& x) const;

 private:
  NormKind kind_;
  LigerParts liger_;
  bool is_fused_;
};

// What gradient checkpointing works on.
class Block : public Module {
 public:
  using Module::Module;
  using Forward = std::function<Tensor(const Tensor& hidden, const Tensor& mask)>;

  // Runs the block in its stead, if set. `forward` owns the block's other inputs, so it can be run again later.
  // `mask` is empty where it is one of those.
  using Wrapper = std::function<Tensor(const Forward& forward, const Tensor& hidden, const Tensor& mask)>;
  Wrapper wrapper = nullptr;
  Wrapper wrapper_of_parts = nullptr;  // The same for each of its own modules.
  bool wraps_inside_hooks = false;     // `wrapper` stands between the block's hooks and its `forward`.

 protected:
  template <typename Run>
  Tensor enter(const Tensor& hidden, Run run) const {
    Hooks* hooks = runtime().module_hooks;
    if (hooks == nullptr) return run(hidden);
    Tensor output =
        hooks_are_outside() ? call(hooks->before_block(*this, hidden), run) : run(hooks->before_block(*this, hidden));
    hooks->after_block(*this, output);
    return output;
  }

  // In place of `call`, in the block's `forward`.
  template <typename Run>
  Tensor call_once(const Tensor& hidden, Run run) const {
    if (!hooks_are_outside()) return call(hidden, run);
    const Scoped scope(runtime().scope, {id(), Role::activations});
    return run(hidden);
  }

  bool is_wrapped() const { return wrapper != nullptr && runtime().training; }
  bool hooks_are_outside() const { return wraps_inside_hooks && is_wrapped(); }
};

}  // namespace memplan
