// Small tensor helpers that several ops share.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include "ops/arguments.h"

namespace shardopt::ops {

// Contiguous, in the precision that `tensor` is computed in.
inline at::Tensor empty_state(const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  return at::empty_symint(shape, tensor.options().dtype(state_dtype(tensor)));
}

inline at::Tensor empty_state(const at::Tensor& tensor) {
  return empty_state(tensor, tensor.sym_sizes());
}

// The largest magnitude in each matrix, as (*batch, 1, 1). NaN if the matrix holds one.
inline at::Tensor max_magnitude(const at::Tensor& x) {
  return x.amax({-2, -1}, /*keepdim=*/true).maximum(x.amin({-2, -1}, /*keepdim=*/true).neg_());
}

// Makes non-negative numbers safe to divide by, for numerators that are zero when they are.
inline at::Tensor nonzero_(const at::Tensor& divisor) {
  return divisor.masked_fill_(divisor.eq(0), 1);
}

inline at::Tensor diagonal_of(const at::Tensor& matrices) {
  return matrices.diagonal(0, -2, -1);
}

}  // namespace shardopt::ops
