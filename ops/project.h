#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <optional>

namespace shardopt::ops {

// Rotates the last dimensions of `x` into `bases` (for a matrix, Q₀ᵀ X Q₁), or `back` out of them.
at::Tensor project(const at::Tensor& x, const c10::List<std::optional<at::Tensor>>& bases,
                   bool back);

}  // namespace shardopt::ops
