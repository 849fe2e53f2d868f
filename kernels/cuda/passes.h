// The fused elementwise passes, on raw pointers. Each returns its launch's status.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/passes/all.h"
#include "kernels/common/strip_blend.h"

namespace shardopt::kernels::cuda {

template <class T>
cudaError_t blend_strip(const StripBlend<T>& pass, cudaStream_t stream);

// `count` elements, in matrices of `size` that each have their own scale.
template <class T>
cudaError_t difference_and_sum(T* a, T* b, const T* scales, int64_t count, int64_t size,
                               cudaStream_t stream);

template <class T>
cudaError_t squared_norms(double* partials, const T* x, int64_t members, int64_t size,
                          cudaStream_t stream);

// One launch for each kind of pass, or more if they do not fit in one table.
cudaError_t run_jobs(std::span<const AnyJob> jobs, cudaStream_t stream);

}  // namespace shardopt::kernels::cuda
