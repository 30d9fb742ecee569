#include "simulator/strategies/matrix_optimizer.hpp"

#include <algorithm>

#include "simulator/operators/decomposition.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/strategies/tuning.hpp"

namespace memplan {
namespace {

Tensor temporary(const char* op, const Parameter& parameter, Count numel, DType dtype) {
  return temporary_for(parameter, op, Role::optimizer, numel, dtype);
}

Tensor temporary(const char* op, const Parameter& parameter, Count numel) {
  return temporary(op, parameter, numel, parameter.tensor.dtype());
}

// LLaMA-Factory's third_party/muon/muon.py, zeropower_via_newtonschulz5. A later round holds the most, since the two
// square matrices of the round before are still there.
Tensor orthogonalized(const Parameter& parameter) {
  constexpr Count kRounds = 5;
  const Count numel = parameter.numel_of_one();
  const Count side = std::min(parameter.tensor.size(0), parameter.tensor.size(1));
  const auto narrow = [&](const char* op, Count count) { return temporary(op, parameter, count, DType::bf16); };
  spend_on({side, side, 2 * numel / side + side, kRounds * parameter.copies()}, DType::bf16);
  use_cublas();
  const Tensor matrix = narrow("div", numel);
  const Tensor squares = narrow("mm", 2 * side * side);
  narrow("mul", 3 * side * side);
  const Tensor terms = narrow("mm", 2 * numel);
  return narrow("add", numel);
}

}  // namespace

// LLaMA-Factory's train/trainer_utils.py, _create_muon_optimizer and _create_galore_optimizer.
MatrixOptimizer::MatrixOptimizer(const TunedModel& model, const Job& job) : job_(job) {
  for (const Parameter* parameter : job.projection ? Parameters() : model.trainable()) {
    if (parameter->tensor.shape().rank() == 2 && !mentions_any(parameter->name, {"embed", "lm_head"})) {
      matrices_.insert(parameter);
    }
  }
  if (!job.projection) return;
  const std::vector<std::string>& named = job.projection->targets;
  const std::vector<std::string> targets = named.empty() ? linear_names(model.module(), job) : named;
  for (const Linear* layer : model.module().all<Linear>()) {
    if (mentions_any(layer->name(), targets)) matrices_.insert(layer->own_parameters().front());
  }
}

void MatrixOptimizer::step(Parameters parameters) {
  std::erase_if(parameters, [](const Parameter* parameter) { return !parameter->tensor.grad(); });
  std::stable_partition(parameters.begin(), parameters.end(), [&](const Parameter* parameter) {
    return matrices_.contains(parameter) != job_.projection.has_value();
  });
  Variables variables;
  for (const Parameter* parameter : parameters) {
    job_.projection ? step_projected(*parameter, variables) : step_muon(*parameter, variables);
  }
}

void MatrixOptimizer::add_moments(const Parameter& parameter, int moments, Count numel) {
  if (!known_.insert(&parameter).second) return;
  // bitsandbytes' 8-bit state has a float for each 256 values, and leaves small tensors in fp32.
  const bool is_bitsandbytes_own = is_bitsandbytes(job_.optimizer);
  const bool is_8_bit = is_bitsandbytes_own && numel >= 4096;
  const Count count = parameter.copies() * (is_8_bit ? numel + 4 * ceil_div(numel, 256) : numel);
  const DType dtype = is_8_bit ? DType::int8 : is_bitsandbytes_own ? DType::fp32 : parameter.tensor.dtype();
  for (int i = 0; i < moments; ++i) state_.push_back(buffer_for(parameter, "exp_avg", Role::optimizer, count, dtype));
}

// The same file, Muon.step. What is no matrix gets AdamW.
void MatrixOptimizer::step_muon(const Parameter& parameter, Variables& variables) {
  const Count numel = parameter.numel_of_one();
  const bool is_matrix = matrices_.contains(&parameter);
  variables.gradient = {};
  add_moments(parameter, is_matrix ? 1 : 2, numel);
  const Tensor denominator = is_matrix ? Tensor() : temporary("add", parameter, numel);
  variables.gradient = temporary(is_matrix ? "add" : "div", parameter, numel);
  if (is_matrix) variables.update = orthogonalized(parameter);
}

// galore_torch's adamw.py, AdamW.step, and apollo_torch's apollo.py, AdamW.step.
void MatrixOptimizer::step_projected(const Parameter& parameter, Variables& variables) {
  const bool is_matrix = matrices_.contains(&parameter);
  variables.gradient = {};
  if (is_matrix) variables.gradient = project(parameter);
  const Count numel = is_matrix ? variables.gradient.numel() : parameter.numel_of_one();
  if (is_matrix && is_bitsandbytes(job_.optimizer)) {
    // adamw8bit.py, AdamW8bit.step, clones the weight, and then puts the projected gradient in the whole one's place.
    temporary("clone", parameter, parameter.numel_of_one());
    parameter.tensor.set_grad(
        buffer_for(parameter, "grad", Role::gradients, parameter.copies() * numel, parameter.tensor.dtype()));
    variables.gradient = {};
  }
  add_moments(parameter, 2, numel);
  if (!is_bitsandbytes(job_.optimizer)) {
    variables.denominator = temporary("sqrt", parameter, numel);
    const Tensor earlier = job_.projection.value().scales_gradient && is_matrix ? variables.update : Tensor();
    variables.update = temporary("div", parameter, numel);
    if (earlier) temporary("mul", parameter, parameter.numel_of_one());  // `scaled_grad` still has the last one.
  }
  if (!is_matrix) return;
  const Tensor whole = temporary("mm", parameter, parameter.numel_of_one());
  variables.update = temporary("mul", parameter, parameter.numel_of_one());
  if (is_bitsandbytes(job_.optimizer)) variables.update = {};
}

// galore_projector.py, GaLoreProjector.project. Every step is taken to be one of those that renew the projector.
Tensor MatrixOptimizer::project(const Parameter& parameter) {
  const Projection& projection = job_.projection.value();
  const Shape& shape = parameter.tensor.shape();
  const Count side = std::min(shape[0], shape[1]);
  const Count rank = projection.comes_from_svd ? std::min(projection.rank, side) : projection.rank;
  const bool is_wide = parameter.tensor.dtype() == DType::fp32;
  const auto [place, is_new] = projectors_.try_emplace(&parameter, state_.size());
  if (is_new) state_.emplace_back();
  {
    const Tensor widened = temporary("to", parameter, is_wide ? 0 : shape.numel(), DType::fp32);
    // In fp32 the projector is a view, which keeps a whole factor alive.
    const bool keeps_factor = projection.comes_from_svd && is_wide;
    const Count kept = side * (keeps_factor ? side : rank);
    Tensor projector =
        buffer_for(parameter, "projector", Role::optimizer, parameter.copies() * kept, parameter.tensor.dtype());
    const Tensor factor =
        temporary("svd", parameter, projection.comes_from_svd && !is_wide ? side * side : 0, DType::fp32);
    if (projection.comes_from_svd) {
      decompose(shape);
      // get_orthogonal_matrix also scales the larger factor by the singular values, and never uses that.
      const Tensor larger = temporary("svd", parameter, shape.numel(), DType::fp32);
      temporary("mm", parameter, shape.numel() / side * rank, DType::fp32);
    }
    state_[place->second] = std::move(projector);
  }
  use_cublas();
  return temporary("mm", parameter, shape.numel() / side * rank);
}

}  // namespace memplan
