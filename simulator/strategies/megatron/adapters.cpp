#include "simulator/strategies/megatron/adapters.hpp"

#include <algorithm>
#include <map>

#include "simulator/models/experts.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/strategies/lora.hpp"
#include "simulator/strategies/tuning.hpp"

namespace memplan {
namespace {

// Each expert has an A and a B of its own, and the dropout sees every copy of a token.
class GroupedAdapter final : public Linear::Adapter {
 public:
  GroupedAdapter(Module& experts, const Parameter& base, const Lora& lora)
      : base_(base.tensor),
        a_(experts.add_parameter("lora_A", base_.shape().with(1, lora.rank)).tensor),
        b_(experts.add_parameter("lora_B", base_.shape().with(2, lora.rank)).tensor),
        dropout_rate_(lora.dropout) {}

  void initialize() const override {}

  Tensor operator()(const Tensor& x) const override {
    const Tensor result = grouped_parallel_linear(x, base_);
    Tensor update = grouped_parallel_linear(dropout(x, dropout_rate_), a_);
    update = grouped_parallel_linear(update, b_);
    update = mul_scalar(update);
    return add({result, update});
  }

 private:
  Tensor base_;
  Tensor a_;
  Tensor b_;
  double dropout_rate_;
};

// LoraParallelLinear._patch_router_gating works in fp32, as the router does.
class RouterAdapter final : public Linear::Adapter {
 public:
  RouterAdapter(Module& block, const ModelSpec& spec, const Lora& lora)
      : a_(block.add_parameter("router.lora_A", {lora.rank, spec.hidden_size}).tensor),
        b_(block.add_parameter("router.lora_B", {spec.experts()->count, lora.rank}).tensor),
        dropout_rate_(lora.dropout) {}

  void initialize() const override {}

  Tensor operator()(const Tensor& x) const override {
    const Tensor wide = to(x, DType::fp32);
    const Tensor narrowed = linear(dropout(wide, dropout_rate_), to(a_, DType::fp32), {});
    return mul_scalar(linear(narrowed, to(b_, DType::fp32), {}));
  }

 private:
  Tensor a_;
  Tensor b_;
  double dropout_rate_;
};

// Empty for the router, the shared expert's gate and the head, which are no layers of Transformer Engine. A vision
// tower is transformers' own, and keeps its names.
std::string name_in_megatron(const Linear& layer, const ModelSpec& spec) {
  static const std::map<std::string, std::string> kNames = {{"qkv_proj", "linear_qkv"},
                                                            {"q_proj", "linear_qkv"},
                                                            {"k_proj", "linear_qkv"},
                                                            {"v_proj", "linear_qkv"},
                                                            {"o_proj", "linear_proj"},
                                                            {"gate_up_proj", "linear_fc1"},
                                                            {"down_proj", "linear_fc2"},
                                                            {"q_a_proj", "linear_q_down_proj"},
                                                            {"q_b_proj", "linear_q_up_proj"},
                                                            {"kv_a_proj_with_mqa", "linear_kv_down_proj"},
                                                            {"kv_b_proj", "linear_kv_up_proj"},
                                                            {"out_proj", "out_proj"},
                                                            {"eh_proj", "eh_proj"}};
  std::string name = layer.name().substr(layer.name().rfind('.') + 1);
  if (mentions_any(layer.name(), {"visual"})) return name;
  if (name.starts_with("in_proj")) return "in_proj";
  if (name == "q_proj" && spec.has_latent_attention()) return "linear_q_proj";
  return kNames.contains(name) ? kNames.at(name) : "";
}

// The frozen parts count only where no target is named.
bool is_adapted(const std::string& path, const std::string& name, const Job& job) {
  if (name.empty()) return false;
  if (!job.lora.targets.empty()) return std::ranges::count(job.lora.targets, name) > 0;
  if (!mentions_any(path, {"visual"})) return !job.frozen.language_model;
  return !job.megatron()->trains_whole_tower &&
         !(mentions_any(path, {"merger"}) ? job.frozen.projector : job.frozen.tower);
}

void adapt_experts(SparseMoe& block, const Job& job) {
  Module& experts = block.experts();
  const auto adapter = [&](const char* name, const char* target) -> std::unique_ptr<Linear::Adapter> {
    if (!is_adapted(block.name(), target, job)) return nullptr;
    const Parameter* base = *std::ranges::find(experts.own_parameters(), experts.name() + name, &Parameter::name);
    return std::make_unique<GroupedAdapter>(experts, *base, job.lora);
  };
  block.gate_up_adapter = adapter(".gate_up_proj", "linear_fc1");
  block.down_adapter = adapter(".down_proj", "linear_fc2");
}

}  // namespace

void add_megatron_adapters(CausalLm& model, const Job& job) {
  const std::size_t known = model.parameters().size();
  for (Linear* layer : model.all<Linear>()) {
    if (is_adapted(layer->name(), name_in_megatron(*layer, model.spec()), job)) add_lora(*layer, job.lora, true);
  }
  for (SparseMoe* block : model.all<SparseMoe>()) {
    adapt_experts(*block, job);
    if (job.megatron()->adapts_routers) {
      block->router_adapter = std::make_unique<RouterAdapter>(*block, model.spec(), job.lora);
    }
  }
  for (const Parameter* parameter : model.parameters()) {
    const bool is_of_tower = job.megatron()->trains_whole_tower && mentions_any(parameter->name, {"visual"});
    if (is_of_tower || parameter->index() >= static_cast<int>(known)) parameter->tensor.set_requires_grad();
  }
}

}  // namespace memplan
