// A batched product of strided tensors, in the column-major terms of BLAS.
#pragma once

#include <ATen/core/Tensor.h>

namespace shardopt::kernels::vendor {

struct GemmOperand {
  at::Tensor tensor;  // a copy, if BLAS could not have read the original
  bool transposed;
  int64_t leading;
  int64_t batch_stride;
};

// c ← alpha · op(a) · op(b) + beta · c, where c is m × n and is never transposed.
struct GemmCall {
  GemmOperand a, b, c;
  int64_t m, n, k, batch;
  double alpha, beta;
};

// out ← alpha · left · right + beta · out, for 3-D tensors, by one call of `gemm`.
void call_gemm(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, double alpha,
               double beta, void (*gemm)(const GemmCall&));

}  // namespace shardopt::kernels::vendor
