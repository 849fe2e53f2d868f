// Per-element maths that the CPU and CUDA kernels share. `V` is a scalar or a SIMD vector of `T`.
#pragma once

#include <cstdint>

// Always inlined: the callers are built for different instruction sets, and must not end up
// sharing one out-of-line copy.
#ifdef __CUDACC__
#define SHARDOPT_ELEMENTWISE __host__ __device__ __forceinline__
#else
#define SHARDOPT_ELEMENTWISE [[gnu::always_inline]] inline
#endif

// On a GPU an array stays in registers only if its loop is unrolled, and unrolling other loops
// takes more of them.
#ifdef __CUDA_ARCH__
#define SHARDOPT_UNROLLED _Pragma("unroll")
#define SHARDOPT_ROLLED _Pragma("unroll 1")
#else
#define SHARDOPT_UNROLLED
#define SHARDOPT_ROLLED
#endif

namespace shardopt::kernels {

// The entries of a matrix that take part in a product. The others count as zeros in an input,
// and are left alone in an output. A symmetric output is computed above the diagonal and mirrored.
enum class Structure : uint8_t { kDense, kUpper, kLower, kSymmetric };

SHARDOPT_ELEMENTWISE constexpr bool holds(Structure structure, int64_t row, int64_t col) {
  if (structure == Structure::kDense) return true;
  return structure == Structure::kLower ? col <= row : row <= col;
}

SHARDOPT_ELEMENTWISE constexpr Structure transpose(Structure structure) {
  if (structure == Structure::kUpper) return Structure::kLower;
  return structure == Structure::kLower ? Structure::kUpper : structure;
}

// out ← alpha · product + beta · out. As in BLAS, a zero `beta` lets `out` be uninitialised.
template <class V, class T>
SHARDOPT_ELEMENTWISE void blend(V& out, const V& product, T alpha, T beta) {
  if (beta == 0) {
    out = alpha * product;
  } else {
    out = (alpha * product) + (beta * out);
  }
}

}  // namespace shardopt::kernels
