// Our own kernels, on raw pointers. Each function returns its launches' status.
//
// Most are bound by memory, so they need many threads in flight, and a test holds each to 64
// registers, but for a few on Blackwell. Given that limit, ptxas may use them all and then spill,
// so a kernel that fits without it has none.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/common/fingerprint.h"
#include "kernels/common/merge.h"
#include "kernels/common/passes/all.h"
#include "kernels/common/triangles.h"

namespace shardopt::kernels::cuda {

// On each multiprocessor. As a launch bound, that leaves a thread 64 registers.
constexpr int kResidentThreads = 1024;

cudaError_t merge(const AnyMerge& pass, int multiprocessors, cudaStream_t stream);

cudaError_t cholesky(const CholeskyBlocks& blocks, cudaStream_t stream);
cudaError_t solve(const SolveBlocks& blocks, cudaStream_t stream);

// The second set of norms that a pass over gradients may take: of their blend with `momentum`.
struct BlendedNorms {
  double* partials = nullptr;
  const float* momentum = nullptr;
  float share = 0;
};

// At each of `starts` lie `members_each` members of `size` entries.
template <class T>
cudaError_t squared_norms(double* partials, std::span<const T* const> starts, int64_t members_each,
                          int64_t size, const BlendedNorms& blended, cudaStream_t stream);

cudaError_t add_fingerprint(int64_t* total, std::span<const Job<Words>> jobs, int64_t sign,
                            cudaStream_t stream);

// One launch for each kind of pass, or more if they do not fit in one table.
cudaError_t run_jobs(std::span<const AnyJob> jobs, cudaStream_t stream);

}  // namespace shardopt::kernels::cuda
