// Structured products and solves on the vendor's BLAS, through ATen. cuBLAS has no batched syrk or
// trmm, so a triangle is covered by strips of rows, each one GEMM. Nothing here names a device,
// which lets the CPU tests run the CUDA back end's tiling.
#pragma once

#include "kernels/common/gemm_call.h"
#include "kernels/common/strip_blend.h"
#include "kernels/unfolding.h"

namespace shardopt::kernels::vendor {

struct Strips {
  int64_t min_rows;  // thinner strips would leave the device idle
  void (*blend_float)(const StripBlend<float>&);
  void (*blend_double)(const StripBlend<double>&);
  void (*gemm)(const GemmCall&);  // for fp32 products at a chosen precision
};

void multiply(const Unfolding& out, const Unfolding& left, const Unfolding& right,
              const Blend& blend, const Strips& strips);

// out ← left · right, for dense operands.
void multiply_dense(const Unfolding& out, const Unfolding& left, const Unfolding& right);

void solve(const Unfolding& x, const Unfolding& lower);

at::Tensor squared_row_norms(const Unfolding& x);

}  // namespace shardopt::kernels::vendor
