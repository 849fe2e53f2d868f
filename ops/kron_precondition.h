#pragma once

#include <ATen/core/Tensor.h>

namespace shardopt::ops {

// For a matrix, Q₀ᵀQ₀ G Q₁ᵀQ₁.
at::Tensor kron_precondition(const at::Tensor& grad, at::TensorList factors);

}  // namespace shardopt::ops
