#pragma once

#include "simulator/tensors/tensor.hpp"

namespace memplan {

// The larger factor of an fp32 matrix's singular value decomposition, which is freed at once. The kernel overwrites a
// copy of its input, and cuSOLVER's own scratch is taken to be as large again (aten/src/ATen/native/cuda/linalg/
// BatchLinearAlgebraLib.cpp, svd_cusolver_gesvdj).
inline void decompose(const Shape& matrix) {
  const Tensor factor = empty("svd", matrix, DType::fp32);
  workspace("svd", Shape{2 * matrix.numel()}, DType::fp32);
}

}  // namespace memplan
