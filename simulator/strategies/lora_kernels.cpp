#include "simulator/strategies/lora_kernels.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "simulator/models/mlp.hpp"
#include "simulator/models/self_attention.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

// Mirrors Axolotl's kernels/lora.py. Each kernel is one autograd function over several adapted layers. It reads their
// weights without calling them, and keeps neither the adapters' fp32 inputs nor the MLP's activation.
namespace memplan {
namespace {

constexpr const char* kLoraKernel = "lora_kernel";

class LoraKernel {
 public:
  LoraKernel(const Module& block, std::vector<const Linear*> layers, const Lora& lora, bool drops)
      : block_(block), layers_(std::move(layers)), lora_(lora), dropout_rate_(drops ? lora.dropout : 0) {
    for (const Module* child : layers_.front()->children()) {
      if (child->name().ends_with("lora_dropout")) dropout_ = child;
    }
    for (const Linear* layer : layers_) adapter_numel_ += lora.rank * (layer->in_features() + layer->out_features());
  }

  // LoRA_MLP.
  Tensor mlp(const Tensor& x) const {
    const Tensor dropped = enter(x);
    const Tensor gate = project(x, *layers_[0]);
    const Tensor up = project(x, *layers_[1]);
    const Tensor hidden = empty_like(kLoraKernel, gate);
    Tensor y = project(hidden, *layers_[2]);
    const Tensor matrices = adapters();
    const Tensor narrowed = narrowed_adapters(x.dtype());
    on_backward(y, {x, dropped, matrices}, {x, dropped, gate, up, narrowed},
                [this](const Node& node, const Tensor& grad) {
                  const Tensor hidden_grad = project(grad, *layers_[2], Makes::input_gradient);
                  spend_in_place(3 * hidden_grad.bytes());
                  return gradients(node, {layers_[1], layers_[0]}, &LoraKernel::add_through_copies);
                });
    return y;
  }

  // LoRA_QKV. A node has one output, so each result gets a node that keeps its gradient until the joint one runs.
  std::array<Tensor, 3> queries_keys_values(const Tensor& x) const {
    const Tensor dropped = enter(x);
    std::array states = {project(x, *layers_[0]), project(x, *layers_[1]), project(x, *layers_[2])};
    const auto arrived = std::make_shared<std::vector<Tensor>>();
    const Tensor joint = placeholder();
    const Tensor matrices = adapters();
    const Tensor narrowed = narrowed_adapters(x.dtype());
    on_backward(joint, {x, dropped, matrices}, {x, dropped, narrowed},
                [this, arrived](const Node& node, const Tensor&) {
                  const std::vector<Tensor> held = std::exchange(*arrived, {});
                  return gradients(node, layers_, &LoraKernel::add_through_update);
                });
    for (const Tensor& state : states) {
      on_backward(state, {joint}, {}, [arrived](const Node&, const Tensor& grad) {
        arrived->push_back(grad);
        return Gradients{placeholder()};
      });
    }
    return states;
  }

  // LoRA_O.
  Tensor output(const Tensor& x) const {
    const Tensor dropped = enter(x);
    Tensor y = project(x, *layers_[0]);
    const Tensor matrices = adapters();
    const Tensor narrowed = narrowed_adapters(x.dtype());
    on_backward(y, {x, dropped, matrices}, {x, dropped, narrowed},
                [this](const Node& node, const Tensor& grad) { return output_gradients(node, grad); });
    return y;
  }

 private:
  using Adder = void (*)(const Tensor& x, const Linear& layer);

  static Tensor placeholder() { return without_data({}, DType::fp32); }
  static Tensor dense_weight(const Linear& layer) { return layer.quantized ? layer.quantized->dequantize() : Tensor(); }
  static Tensor input_gradient(const Tensor& x, const Linear& layer) {
    return product(kLoraKernel, x.shape(), x.dtype(), of_linear(x.shape(), layer.out_features()),
                   Makes::input_gradient);
  }
  static void add_in_place(const Tensor& x, const Linear& layer) {
    const Tensor dense = dense_weight(layer);
    spend_on(of_linear(x.shape(), layer.out_features()), x.dtype());
  }
  // `dX += grad @ weight`, after the zeros that the MLP's gradient starts as.
  static void add_through_copies(const Tensor& x, const Linear& layer) {
    const Tensor dense = dense_weight(layer);
    input_gradient(x, layer);
  }
  // The adapter's update is spelled out as a whole matrix.
  static void add_through_update(const Tensor& x, const Linear& layer) {
    add_in_place(x, layer);
    empty(kLoraKernel, {layer.out_features(), layer.in_features()}, x.dtype());
  }

  bool is_lean() const { return lora_.kernels.add_in_place; }

  // Returns the adapters' own input, if they have dropout. ZeRO-3 sees the call of that module, and so loses its trace
  // in a reference pass, which leaves the call out.
  Tensor enter(const Tensor& x) const {
    if (Hooks* hooks = runtime().module_hooks) hooks->before_borrowing(block_);
    if (lora_.dropout == 0 || !runtime().training || runtime().adapters_are_off) return {};
    return dropout_->call(x, [&](const Tensor& kept) { return dropout(kept, dropout_rate_); });
  }

  // matmul_lora.
  Tensor project(const Tensor& x, const Linear& layer, Makes makes = Makes::output) const {
    const Shape shape = x.shape().with(-1, makes == Makes::output ? layer.out_features() : layer.in_features());
    Tensor dense = dense_weight(layer);
    Tensor y = product(kLoraKernel, shape, x.dtype(), of_linear(shape, x.size(-1)), makes);
    dense = {};
    Tensor scaled = is_lean() ? Tensor() : empty_like("mul", x);
    const Shape narrow = shape.with(-1, lora_.rank);
    const Tensor low_rank = product(kLoraKernel, narrow, x.dtype(), of_linear(narrow, x.size(-1)), makes);
    scaled = {};
    spend_on(of_linear(shape, lora_.rank), x.dtype());
    if (!is_lean()) empty_like(kLoraKernel, y);
    return y;
  }

  // The adapters' matrices as they are saved, in one tensor.
  Tensor narrowed_adapters(DType dtype) const {
    const bool is_copied = is_lean() && first_adapter().dtype() != dtype;
    Tensor all = is_copied ? empty("to", Shape{adapter_numel_}, dtype) : placeholder();
    all.impl()->parts = static_cast<std::uint8_t>(2 * layers_.size());
    return all;
  }
  const Tensor& first_adapter() const { return layers_.front()->parameters().back()->tensor; }

  // Stands for all of the adapters' matrices as one input. They get their gradients when it gets its own.
  Tensor adapters() const {
    Tensor all;
    for (const Linear* layer : layers_) {
      const std::vector<Parameter*> parameters = layer->parameters();
      const Tensor more = placeholder();
      on_backward(more, {parameters.end()[-2]->tensor, parameters.back()->tensor, all}, {},
                  [](const Node& node, const Tensor& grad) {
                    const auto of = [&](int i) {
                      return empty(kLoraKernel, node.inputs[i]->output_shape, node.inputs[i]->output_dtype);
                    };
                    return Gradients{of(0), of(1), grad};
                  });
      all = more;
    }
    return all;
  }

  // The adapters' gradients, which are made before that of the input.
  Tensor adapter_gradients(const Tensor& x) const {
    spend_on({x.numel() / x.size(-1), adapter_numel_ / lora_.rank, lora_.rank, 2}, x.dtype());
    return empty(kLoraKernel, Shape{adapter_numel_}, is_lean() ? first_adapter().dtype() : x.dtype());
  }

  // Older kernels write the input's gradient over the input.
  Gradients gradients(const Node& node, const std::vector<const Linear*>& readers, Adder add_older) const {
    const Tensor& x = node.saved[0];
    const Tensor of_adapters = adapter_gradients(x);
    Tensor input_grad = x.detach();
    for (const Linear* layer : readers) {
      if (is_lean() && layer == readers.front()) {
        const Tensor dense = dense_weight(*layer);
        input_grad = input_gradient(x, *layer);
      } else {
        (is_lean() ? &add_in_place : add_older)(x, *layer);
      }
    }
    return {input_grad, node.saved[1] ? empty_like("zeros", x) : Tensor(), placeholder()};
  }

  Gradients output_gradients(const Node& node, const Tensor& grad) const {
    const Linear& layer = *layers_.front();
    const Tensor& x = node.saved[0];
    const Tensor outer = is_lean() ? Tensor()
                                   : product(kLoraKernel, {x.size(-1), grad.size(-1)}, x.dtype(),
                                             of_linear(grad.shape(), x.size(-1)), Makes::weight_gradient);
    if (outer) empty_like("mul", outer);
    const Tensor of_adapters = adapter_gradients(x);
    Tensor dense = dense_weight(layer);
    const Tensor input_grad = input_gradient(x, layer);
    dense = {};
    if (!is_lean()) empty(kLoraKernel, x.shape().with(-1, std::max(x.size(-1), grad.size(-1))), x.dtype());
    const Tensor unscaled = node.saved[1] ? empty_like(kLoraKernel, x) : Tensor();
    return {input_grad, unscaled ? empty_like("mul", x) : Tensor(), placeholder()};
  }

  const Module& block_;
  std::vector<const Linear*> layers_;
  const Lora& lora_;
  double dropout_rate_;
  const Module* dropout_ = nullptr;
  Count adapter_numel_ = 0;
};

// Null unless the block has each of these layers, with an adapter (monkeypatch/lora_kernels.py,
// apply_lora_kernel_patches).
std::shared_ptr<LoraKernel> kernel_over(Module& block, const std::vector<std::string_view>& names, const Lora& lora,
                                        bool drops) {
  std::vector<const Linear*> layers;
  for (const std::string_view name : names) {
    for (const Linear* layer : block.all<Linear>()) {
      if (layer->adapter && layer->name().ends_with(name)) layers.push_back(layer);
    }
  }
  if (layers.size() != names.size()) return nullptr;
  block.borrows_late = true;
  for (const Linear* layer : layers) {
    for (Parameter* parameter : layer->parameters()) block.borrow_parameter(*parameter);
  }
  return std::make_shared<LoraKernel>(block, std::move(layers), lora, drops);
}

}  // namespace

void use_lora_kernels(CausalLm& model, const Lora& lora, bool drops) {
  const LoraKernels& wanted = lora.kernels;
  for (GatedMlp* mlp : wanted.mlp ? model.all<GatedMlp>() : std::vector<GatedMlp*>()) {
    if (!mlp->name().ends_with(".mlp") || mlp->name().find("visual") != std::string::npos) continue;
    if (const auto kernel = kernel_over(*mlp, {".gate_proj", ".up_proj", ".down_proj"}, lora, drops)) {
      mlp->fused = [kernel](const Tensor& x) { return kernel->mlp(x); };
    }
  }
  if (!wanted.qkv && !wanted.output) return;
  for (SelfAttention* attention : model.all<SelfAttention>()) {
    if (attention->name().find("vision_tower") != std::string::npos) continue;
    if (const auto kernel =
            wanted.qkv ? kernel_over(*attention, {".q_proj", ".k_proj", ".v_proj"}, lora, drops) : nullptr) {
      attention->fused_projections = [kernel](const Tensor& x) { return kernel->queries_keys_values(x); };
    }
    if (const auto kernel = wanted.output ? kernel_over(*attention, {".o_proj"}, lora, drops) : nullptr) {
      attention->fused_output = [kernel](const Tensor& x) { return kernel->output(x); };
    }
  }
}

}  // namespace memplan
