#include "simulator/strategies/parameter_lora.hpp"

#include "simulator/models/experts.hpp"
#include "simulator/operators/autocast.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {
namespace {

// An adapter on a bare weight is never applied to the tokens. Each pass builds the whole adapted weight instead.
class ParameterAdapter final : public Module, public WeightAdapter {
 public:
  ParameterAdapter(Module& parent, const std::string& name, Tensor base, Count rank)
      : Module(parent, name), base_(std::move(base)), rank_(rank) {
    a_ = make<Module>("lora_A")->add_parameter("weight", {rank * matrices(), base_.size(-1)}).tensor;
    b_ = make<Module>("lora_B")->add_parameter("weight", {base_.size(-2), rank * matrices()}).tensor;
  }

  // Mirrors ParamWrapper._activate_lora.
  std::function<Tensor()> activate() const override {
    if (matrices() > 1 && runtime().behaviour.adapts_experts_in_one_product) {
      const Tensor left = to(stacked_b(), base_.dtype());
      const Tensor right = to(stacked_a(), base_.dtype());
      return [this, left, right] {
        const Autocast off(std::nullopt);
        return add_in_place(matmul({left, right}), base_);
      };
    }
    return [this, delta = to(scaled_product(), base_.dtype())] { return add({base_, delta}); };
  }

 private:
  Count matrices() const { return base_.shape().rank() == 3 ? base_.size(0) : 1; }
  Tensor stacked_a() const { return reshape(a_, {matrices(), rank_, base_.size(-1)}); }
  Tensor stacked_b() const {
    return transpose(transpose(reshape(b_, {base_.size(-2), rank_, matrices()}), 1, 2), 0, 1);
  }

  // Mirrors ParamWrapper.get_delta_weight.
  Tensor scaled_product() const { return mul_scalar(reshape(matmul({stacked_b(), stacked_a()}), base_.shape())); }

  Tensor base_;
  Count rank_;
  Tensor a_;
  Tensor b_;
};

}  // namespace

void add_parameter_lora(CausalLm& model, const AdaptedParameters& adapted) {
  for (SparseMoe* block : adapted.any() ? model.all<SparseMoe>() : std::vector<SparseMoe*>()) {
    const auto adapt = [&](SparseMoe::Weight weight, const char* name, Count rank) {
      if (rank > 0) block->adapt(weight, *block->make<ParameterAdapter>(name, block->tensor_of(weight), rank));
    };
    adapt(SparseMoe::Weight::router, "gate", adapted.router);
    adapt(SparseMoe::Weight::gate_up, "experts.base_layer", adapted.gate_up);
    adapt(SparseMoe::Weight::down, "experts", adapted.down);
  }
}

}  // namespace memplan
