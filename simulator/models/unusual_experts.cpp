#include "simulator/models/unusual_experts.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {

ExpertsBesideMlp::ExpertsBesideMlp(Module& layer, const ModelSpec& model, const ExpertsSpec& spec)
    : SparseMoe(layer, "", model, spec) {
  const auto norm = [&](const char* name) {
    return make<Norm>(name, model.hidden_size, model.final_norm, model.liger);
  };
  mlp_ = make<GatedMlp>("mlp", model.names, model.hidden_size, spec.shared_width, false,
                        gating_of(model, model.liger.mlp));
  before_mlp_ = norm("pre_feedforward_layernorm");
  scaling_router_ = make<Module>("router");
  scaling_router_->add_parameter("scale", {model.hidden_size});
  scaling_router_->add_parameter("per_expert_scale", {spec.count});
  router_norm_ = scaling_router_->make<Norm>("norm", 0, NormKind::unweighted);
  router_projection_ = scaling_router_->make<Linear>("proj", model.hidden_size, spec.count);
  add_experts();
  after_mlp_ = norm("post_feedforward_layernorm_1");
  after_experts_ = norm("post_feedforward_layernorm_2");
  before_experts_ = norm("pre_feedforward_layernorm_2");
}

Tensor ExpertsBesideMlp::operator()(const Tensor& residual, Collected* /*collected*/) const {
  Tensor dense = (*before_mlp_)(residual);
  dense = (*mlp_)(dense, nullptr);
  const Tensor first = (*after_mlp_)(dense);
  const Tensor rows = reshape(residual, {residual.numel() / residual.size(-1), residual.size(-1)});
  const Tensor scores = scaling_router_->call(rows, [&](const Tensor& input) { return route_scaled(input); });
  Tensor second = (*before_experts_)(rows);
  second = experts().call(second, [&](const Tensor& routed) { return run_experts(routed, scores); });
  second = (*after_experts_)(reshape(second, residual.shape()));
  return add({first, second});
}

// Gemma4TextRouter.forward.
Tensor ExpertsBesideMlp::route_scaled(const Tensor& rows) const {
  const std::vector<Parameter*>& scales = scaling_router_->own_parameters();
  Tensor x = (*router_norm_)(rows);
  x = mul_scalar(mul({x, scales.front()->tensor}));
  const Tensor logits = (*router_projection_)(x);
  const bool widens = runtime().behaviour.scaled_router_widens || runtime().autocast;
  const Tensor best = pick(softmax(logits, widens ? DType::fp32 : logits.dtype()), spec().per_token);
  const Tensor chosen = empty("topk", Shape{best.numel()}, DType::int64);
  return mul({best, reshape(gather_rows(scales.back()->tensor, chosen), best.shape())});
}

DenselyRunExperts::DenselyRunExperts(Module& layer, const ModelSpec& model, const ExpertsSpec& spec)
    : SparseMoe(layer, model.names.mlp, model, spec) {
  is_leaf = true;
  add_experts();
  linear_router_ = make<Module>("router");
  linear_router_->add_parameter("weight", {spec.count, model.hidden_size});
  shared_expert_ = make<GatedMlp>("shared_expert", model.names, model.hidden_size, spec.shared_width, false,
                                  gating_of(model, model.liger.mlp));
}

Tensor DenselyRunExperts::operator()(const Tensor& x, Collected* /*collected*/) const {
  return call(x, [&](const Tensor& input) {
    const Count count = spec().count;
    const Tensor rows = reshape(input, {input.numel() / input.size(-1), input.size(-1)});
    const Tensor scores = linear_router_->call(rows, [&](const Tensor& tokens) {
      return sigmoid(linear(tokens, linear_router_->own_parameters().front()->tensor, {}));
    });
    Tensor copies = empty("repeat", {count, rows.size(0), rows.size(1)}, rows.dtype());
    const Tensor one_copy = reshape(rows, copies.shape().with(0, 1));
    pass_gradient(copies, {one_copy});
    copies = mul({copies, reshape(scores, copies.shape().with(-1, 1))});
    const Tensor results = experts().call(copies, [&](const Tensor& routed) { return run_all(routed); });
    const Tensor shared = (*shared_expert_)(rows, nullptr);
    return reshape(add_in_place(shared, reshape(sum(results, 0), rows.shape())), input.shape());
  });
}

// Llama4TextExperts.forward. Its weights are stored as the products take them, so they are only named otherwise here.
Tensor DenselyRunExperts::run_all(const Tensor& copies) const {
  WeightInUse down = in_use(Weight::down);
  WeightInUse first = in_use(Weight::gate_up);
  const Tensor gate_up = batched_linear(copies, first.get());
  const std::vector<Tensor> halves = split(gate_up, -1, {spec().width, spec().width});
  const Tensor activated = mul({halves[1], silu(halves[0])});
  return batched_linear(activated, down.get());
}

}  // namespace memplan
