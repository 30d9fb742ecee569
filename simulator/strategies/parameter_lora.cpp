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
  ParameterAdapter(Module& parent, const std::string& name, const Shape& shape, Count rank)
      : Module(parent, name), shape_(shape), rank_(rank) {
    a_ = make<Module>("lora_A")->add_parameter("weight", {rank * matrices(), shape_[-1]}).tensor;
    b_ = make<Module>("lora_B")->add_parameter("weight", {shape_[-2], rank * matrices()}).tensor;
  }

  // Mirrors ParamWrapper._activate_lora.
  std::function<Tensor()> activate(const std::function<Tensor()>& base) const override {
    const DType dtype = base().dtype();
    if (matrices() > 1 && runtime().behaviour.adapts_experts_in_one_product) {
      const Tensor left = to(stacked_b(), dtype);
      const Tensor right = to(stacked_a(), dtype);
      return [base, left, right] {
        const Autocast off(std::nullopt);
        const Tensor weight = base();
        return add_in_place(matmul({left, right}), weight);
      };
    }
    return [base, delta = to(scaled_product(), dtype)] { return add({base(), delta}); };
  }

 private:
  Count matrices() const { return shape_.rank() == 3 ? shape_[0] : 1; }
  Tensor stacked_a() const { return reshape(a_, {matrices(), rank_, shape_[-1]}); }
  Tensor stacked_b() const { return transpose(transpose(reshape(b_, {shape_[-2], rank_, matrices()}), 1, 2), 0, 1); }

  // Mirrors ParamWrapper.get_delta_weight.
  Tensor scaled_product() const { return mul_scalar(reshape(matmul({stacked_b(), stacked_a()}), shape_)); }

  Shape shape_;
  Count rank_;
  Tensor a_;
  Tensor b_;
};

}  // namespace

void add_parameter_lora(CausalLm& model, const AdaptedParameters& adapted) {
  for (SparseMoe* block : adapted.any() ? model.all<SparseMoe>() : std::vector<SparseMoe*>()) {
    const auto adapt = [&](SparseMoe::Weight weight, const char* name, Count rank) {
      if (rank > 0) block->adapt(weight, *block->make<ParameterAdapter>(name, block->shape_of(weight), rank));
    };
    adapt(SparseMoe::Weight::router, "gate", adapted.router);
    adapt(SparseMoe::Weight::gate_up, "experts.base_layer", adapted.gate_up);
    adapt(SparseMoe::Weight::down, "experts", adapted.down);
  }
}

}  // namespace memplan
