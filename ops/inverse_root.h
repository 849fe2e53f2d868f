#pragma once

#include <ATen/core/Tensor.h>

namespace shardopt::ops {

// (factor + eps·I)^(−1/root), for positive semi-definite factors.
at::Tensor inverse_root(const at::Tensor& factor, double root, double eps);

}  // namespace shardopt::ops
