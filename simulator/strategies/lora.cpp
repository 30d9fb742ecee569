#include "simulator/strategies/lora.hpp"

#include "simulator/operators/decomposition.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {

namespace {

// Mirrors PEFT's tuners/lora/layer.py, Linear. The modules without parameters are there because ZeRO-3 prefetches at
// every module's call.
class LoraAdapter final : public Linear::Adapter {
 public:
  LoraAdapter(Linear& base, const Lora& lora, bool drops, bool is_own_unit)
      : base_(base),
        wrapper_(base, "lora"),
        dropout_(base, "lora_dropout"),
        a_(base, "lora_A", base.in_features(), lora.rank),
        b_(base, "lora_B", lora.rank, base.out_features()),
        start_(lora.start),
        is_own_unit_(is_own_unit),
        has_dropout_(lora.dropout > 0),
        dropout_rate_(drops ? lora.dropout : 0) {
    wrapper_.borrow_parameter(*a_.own_parameters().front());  // for its dtype
    wrapper_.wrapped = &base;
    if (!lora.is_dora) return;
    magnitude_ = base.make<Module>("lora_magnitude_vector");
    magnitude_->add_parameter("weight", {base.out_features()});
    magnitude_->borrow_parameter(*a_.own_parameters().front());
    for (Parameter* parameter : base.own_parameters()) magnitude_->borrow_parameter(*parameter);
  }

  // DoRA's magnitudes start as the norms of the adapted weight (tuners/lora/dora.py, DoraLinearLayer.update_layer).
  void initialize() const override {
    if (start_ != Lora::Start::at_random) start_from_weight();
    if (magnitude_ == nullptr) return;
    const auto matrix = [&] { return empty("dora", {base_.out_features(), base_.in_features()}, a_.weight().dtype()); };
    const Tensor dense = base_.quantized || !base_.weight().has_data() ? matrix() : Tensor();
    const std::array temporaries = {matrix(), matrix(), matrix()};
  }

  // Mirrors Linear.forward, or for 4-bit weights tuners/lora/bnb.py, Linear4bit.forward.
  Tensor operator()(const Tensor& x) const override {
    return wrapper_.call(x, [&](const Tensor& input) {
      Tensor result = base_.base(input);
      if (runtime().adapters_are_off) return result;
      const Quantization* format = base_.quantized ? base_.quantized->format : nullptr;
      if (format != nullptr && format->method == Quantization::Method::bnb4) result = clone(result);
      const bool converts = format == nullptr || !runtime().autocast;
      const DType dtype = result.dtype();
      const Tensor cast = converts ? to(input, is_own_unit_ ? DType::fp32 : a_.weight().dtype()) : input;
      Tensor update = magnitude_ != nullptr ? dora_update(cast, result) : lora_update(cast);
      if (format != nullptr && converts && magnitude_ == nullptr) update = to(update, dtype);
      result = add({result, std::move(update)});
      return converts ? to(std::move(result), dtype) : result;
    });
  }

 private:
  // tuners/lora/layer.py, LoraLayer, takes a PiSSA adapter out of the weight in fp32.
  void start_from_weight() const {
    const Shape shape{base_.out_features(), base_.in_features()};
    const Count side = start_ == Lora::Start::from_svd ? std::min(shape[0], shape[1]) : 0;
    const Tensor wide = to(base_.weight().detach(), DType::fp32);
    const Tensor smaller = empty("svd", {side, side}, DType::fp32);
    if (side > 0) decompose(shape);
    use_cublas();
    empty("pissa", {side > 0 ? 3 : 2, shape.numel()}, DType::fp32);
  }

  Tensor dropped(const Tensor& x) const {
    return dropout_.call(x, [&](const Tensor& kept) { return dropout(kept, dropout_rate_); });
  }

  Tensor through_both(Tensor x) const {
    x = a_(x);
    return b_(x);
  }

  Tensor lora_update(const Tensor& x) const { return mul_scalar(through_both(dropped(x))); }

  // Mirrors DoraLinearLayer.forward. For its norms it builds the adapted weight, by sending an identity matrix through
  // the adapter.
  Tensor dora_update(const Tensor& x, const Tensor& result) const {
    const bool repeats_base = (has_dropout_ && runtime().training) || runtime().behaviour.dora_always_repeats_base;
    return magnitude_->call(repeats_base ? dropped(x) : x, [&](const Tensor& input) {
      const Tensor identity = empty("eye", {base_.in_features(), base_.in_features()}, input.dtype());
      const Tensor lora_weight = transpose(through_both(identity), 0, 1);
      const Tensor weight = to(base_.quantized ? base_.quantized->dequantize() : base_.weight(), input.dtype());
      add({weight, mul_scalar(lora_weight.detach())});
      const Tensor scales = mul_scalar(magnitude_->own_parameters().front()->tensor);
      const Tensor lora_result = through_both(input);
      const Tensor base_result = repeats_base   ? linear(input, weight, {})
                                 : base_.bias() ? sub({result, base_.bias()})
                                                : result;
      Tensor rescaled = mul({add_scalar(scales), base_result});
      Tensor update = mul({scales, lora_result});
      update = mul_scalar(update);
      return add({std::move(rescaled), std::move(update)});
    });
  }

  const Linear& base_;
  Module wrapper_;
  Module dropout_;
  Linear a_;
  Linear b_;
  Module* magnitude_ = nullptr;
  Lora::Start start_;
  bool is_own_unit_;
  bool has_dropout_;
  double dropout_rate_;
};

}  // namespace

void add_lora(Linear& layer, const Lora& lora, bool drops, bool is_own_unit) {
  layer.adapter = std::make_unique<LoraAdapter>(layer, lora, drops, is_own_unit);
}

// Mirrors PEFT's tuners/lora/layer.py, Embedding.forward.
void add_lora(Embedding& layer, const Lora& lora, bool keeps_hook) {
  const Shape table = layer.own_parameters().front()->tensor.shape();
  const Tensor a = layer.make<Module>("lora_embedding_A")->add_parameter("default", {lora.rank, table[0]}).tensor;
  const Tensor b = layer.make<Module>("lora_embedding_B")->add_parameter("default", {table[1], lora.rank}).tensor;
  layer.adapter = [a, b, keeps_hook](const Tensor& ids, const Tensor& output) {
    if (keeps_hook) output.set_requires_grad();
    const Tensor rows = embedding(ids, transpose(a, 0, 1));
    return to(add({output, mul_scalar(linear(rows, b, {}))}), output.dtype());
  };
}

}  // namespace memplan
