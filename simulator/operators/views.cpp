#include "simulator/operators/views.hpp"

#include <memory>

#include "simulator/operators/aclnn.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// A node has one output, so each part gets a node that only keeps its gradient until the joint one runs.
template <typename LayoutOf>
std::vector<Tensor> parts_of(const Tensor& x, Count count, LayoutOf layout_of) {
  const auto arrived = needs_grad({x}) ? std::make_shared<std::vector<Tensor>>() : nullptr;
  const Tensor joint = without_data(x.shape(), x.dtype());
  on_backward(joint, {x}, {}, [arrived](const Node& node, const Tensor&) {
    Tensor joined = empty("cat", node.output_shape, node.output_dtype);
    arrived->clear();
    return Gradients{joined};
  });
  std::vector<Tensor> parts;
  for (Count i = 0; i < count; ++i) {
    parts.push_back(x.alias(layout_of(i)));
    parts.back().impl()->is_offset = i > 0;
    on_backward(parts.back(), {joint}, {}, [arrived](const Node& node, const Tensor& grad) {
      arrived->push_back(grad);
      return Gradients{without_data(node.inputs[0]->output_shape, grad.dtype())};
    });
  }
  return parts;
}

}  // namespace

Tensor reshape(Operand input, const Shape& shape) {
  const Tensor x = input.take();
  const std::optional<Layout> view = x.layout().viewed_as(shape);
  Tensor y = view ? x.alias(*view) : empty("reshape", shape, x.dtype());
  y.impl()->is_view = true;
  on_backward(y, {x}, {}, [](const Node& node, const Tensor& grad) {
    return Gradients{reshape(grad, node.inputs[0]->output_shape)};
  });
  return y;
}

Tensor transpose(Operand input, int a, int b) {
  const Tensor x = input.take();
  Tensor y = x.alias(x.layout().transposed(a, b));
  on_backward(y, {x}, {}, [a, b](const Node&, const Tensor& grad) { return Gradients{transpose(grad, a, b)}; });
  return y;
}

Tensor expand(Operand input, const Shape& shape) {
  const Tensor x = input.take();
  Layout layout{shape, x.layout().strides};
  for (int dim = 0; dim < shape.rank(); ++dim) {
    if (shape[dim] != x.size(dim)) layout.strides[dim] = 0;
  }
  Tensor y = x.alias(layout);
  pass_gradient(y, {x});
  return y;
}

Tensor slice(Operand input, int dim, Count length) {
  Tensor x = input.take();
  if (length == x.size(dim)) return x;
  Tensor y = x.alias(Layout{x.shape().with(dim, length), x.layout().strides});
  on_backward(y, {x}, {}, [](const Node& node, const Tensor& grad) {
    return Gradients{empty("slice_backward", node.inputs[0]->output_shape, grad.dtype())};
  });
  return y;
}

Tensor select(Operand input, int dim) {
  const Tensor x = input.take();
  Tensor y = x.alias(Layout{x.shape().without(dim), x.layout().strides.without(dim)});
  on_backward(y, {x}, {}, [](const Node& node, const Tensor& grad) {
    return Gradients{empty("select_backward", node.inputs[0]->output_shape, grad.dtype())};
  });
  return y;
}

Tensor unsqueeze(Operand input) {
  Tensor x = input.take();
  Shape shape = x.shape();
  shape.push_back(1);
  return reshape(std::move(x), shape);
}

std::vector<Tensor> split(Operand input, int dim, const Shape& lengths) {
  const Tensor x = input.take();
  return parts_of(x, lengths.rank(), [&](Count i) {
    return Layout{x.shape().with(dim, lengths[static_cast<int>(i)]), x.layout().strides};
  });
}

std::vector<Tensor> unbind(Operand input) {
  const Tensor x = input.take();
  return parts_of(x, x.size(0), [&](Count) { return Layout{x.shape().without(0), x.layout().strides.without(0)}; });
}

Tensor pad(Operand input, int dim, Count length) {
  const Tensor x = input.take();
  Tensor y = empty("pad", x.shape().with(dim, length), x.dtype());
  on_backward(y, {x}, {}, [](const Node& node, const Tensor& grad) {
    return Gradients{empty("pad_backward", node.inputs[0]->output_shape, grad.dtype())};
  });
  return y;
}

Tensor repeat_interleave(Operand input, int dim, Count times) {
  Tensor x = input.take();
  if (times == 1) return x;
  Tensor y = empty("repeat_interleave", x.shape().with(dim, x.size(dim) * times), x.dtype());
  pass_gradient(y, {x});
  return y;
}

Tensor contiguous(Operand input) {
  Tensor x = input.take();
  if (x.layout().is_contiguous()) return x;
  Tensor y = empty("contiguous", x.shape(), x.dtype());
  pass_gradient(y, {x});
  return y;
}

Tensor clone(Operand input) {
  const Tensor x = input.take();
  Tensor y = empty_like("clone", x);
  pass_gradient(y, {x});
  return y;
}

Tensor to(Operand input, DType dtype) {
  Tensor x = input.take();
  if (x.dtype() == dtype) return x;
  Tensor y = aclnn::is_in_use() ? aclnn::vector_result("to", x.shape(), dtype, {&x}) : empty_like("to", x, dtype);
  pass_gradient(y, {x});
  return y;
}

Tensor cat(Operands inputs) {
  const Tensor a = inputs.left.take();
  const Tensor b = inputs.right.take();
  const Shape shape = a.shape().with(-1, a.size(-1) + b.size(-1));
  const DType dtype = promote(a.dtype(), b.dtype());
  Tensor y = aclnn::is_in_use() ? aclnn::vector_result("cat", shape, dtype, {&a, &b}) : empty("cat", shape, dtype);
  on_backward(y, {a, b}, {}, [front = a.size(-1)](const Node&, const Tensor& grad) {
    return Gradients{slice(grad, -1, front), slice(grad, -1, grad.size(-1) - front)};
  });
  return y;
}

Tensor gather_rows(Operand input, const Tensor& indices) {
  const Tensor x = input.take();
  before_kernel({x}, {indices});
  Tensor y = empty("index", x.shape().with(0, indices.numel()), x.dtype());
  on_backward(y, {x}, {indices}, [](const Node& node, const Tensor& grad) {
    return Gradients{empty("index_backward", node.inputs[0]->output_shape, grad.dtype())};
  });
  return y;
}

Tensor scatter_rows(Operand input, const Tensor& indices, Count rows) {
  const Tensor x = input.take();
  Tensor y = empty("index_put", x.shape().with(0, rows), x.dtype());
  on_backward(y, {x}, {indices},
              [](const Node& node, const Tensor& grad) { return Gradients{gather_rows(grad, node.saved[0])}; });
  return y;
}

Tensor assign(const Tensor& whole, Operand part) {
  const Tensor source = part.take();
  Tensor y = whole.detach();
  on_backward(y, {whole, source}, {}, [shape = source.shape()](const Node& node, const Tensor& grad) {
    const Tensor rest = empty("copy_slices", grad.shape(), grad.dtype());
    const Tensor of_part = empty("clone", shape, grad.dtype());
    return Gradients{node.needs(0) ? rest : Tensor(), of_part};
  });
  return y;
}

Tensor add_to_rows(const Tensor& whole, const Tensor& indices, Operand part) {
  const Tensor source = part.take();
  Tensor y = whole.detach();
  on_backward(y, {whole, source}, {indices, source}, [](const Node& node, const Tensor& grad) {
    return Gradients{node.needs(0) ? grad : Tensor(), gather_rows(grad, node.saved[0])};
  });
  return y;
}

// The kernel lays the mask out in full, and sums it up.
Tensor masked_scatter(const Tensor& whole, const Tensor& part) {
  constexpr const char* kOp = "masked_scatter";
  Tensor y = empty(kOp, whole.shape(), whole.dtype());
  const std::array scratch = {workspace(kOp, whole.shape(), DType::boolean),
                              workspace(kOp, whole.shape(), DType::int64)};
  on_backward(y, {whole, part}, {}, [](const Node& node, const Tensor& grad) {
    Gradients grads;
    if (node.needs(0)) grads[0] = empty_like("masked_fill", grad);
    if (!node.needs(1)) return grads;
    const Shape& shape = node.inputs[1]->output_shape;
    const Tensor positions = workspace("nonzero", {shape.numel(), grad.shape().rank()}, DType::int64);
    grads[1] = empty("masked_select", shape, grad.dtype());
    return grads;
  });
  return y;
}

}  // namespace memplan
