// Small tensor helpers that several ops share.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/backend.h"
#include "ops/arguments.h"
#include "ops/scratch.h"

namespace shardopt::ops {

// Contiguous, in the precision that `tensor` is computed in.
inline at::Tensor empty_state(const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  return scratch(shape, tensor.options().dtype(state_dtype(tensor)));
}

inline at::Tensor empty_state(const at::Tensor& tensor) {
  return empty_state(tensor, tensor.sym_sizes());
}

// Calls `body` with a float or a double, as `tensor` holds.
template <class Body>
void with_state_type(const at::Tensor& tensor, const Body& body) {
  if (tensor.scalar_type() == at::kFloat) return body(float{});
  TORCH_CHECK(tensor.scalar_type() == at::kDouble, "shardopt: cannot compute in ", tensor.dtype());
  body(double{});
}

template <class T>
kernels::Rows<T> rows_of(const at::Tensor& tensor, int64_t length) {
  TORCH_CHECK(tensor.is_contiguous(), "shardopt: a pass got a tensor that is not contiguous");
  return {tensor.data_ptr<std::remove_const_t<T>>(), length};
}

// gain · x + shift · I, for contiguous square matrices.
inline at::Tensor shifted(const at::Tensor& x, double gain, double shift) {
  at::Tensor out = empty_state(x);
  const int64_t side = x.size(-1);
  with_state_type(x, [&]<class T>(T) {
    const kernels::ShiftPass<T> pass{rows_of<const T>(x, side), rows_of<T>(out, side),
                                     static_cast<T>(gain), static_cast<T>(shift)};
    kernels::run_pass(x, pass, x.numel() / side, side);
  });
  return out;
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
