// cuBLAS, and our own kernels for the fused passes, all on the current stream. The
// ops have already made the tensors' device the current one.
#include "kernels/backend.h"

#include <ATen/Dispatch.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/common/vendor_blas.h"
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/passes.h"

namespace shardopt::kernels::cuda {
namespace {

template <class T>
void launch_blend(const StripBlend<T>& pass) {
  C10_CUDA_CHECK(blend_strip(pass, c10::cuda::getCurrentCUDAStream()));
}

constexpr vendor::Strips kStrips{.min_rows = 256,
                                 .blend_float = launch_blend<float>,
                                 .blend_double = launch_blend<double>,
                                 .gemm = gemm};

class CudaBackend final : public Backend {
 public:
  void multiply(const Unfolding& out, const Unfolding& left, const Unfolding& right,
                const Blend& blend) const override {
    vendor::multiply(out, left, right, blend, kStrips);
  }

  void solve(const Unfolding& x, const Unfolding& lower) const override { vendor::solve(x, lower); }

  [[nodiscard]] at::Tensor squared_row_norms(const Unfolding& x) const override {
    return vendor::squared_row_norms(x);
  }

  void squared_norms(const at::Tensor& partials, const at::Tensor& x) const override {
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "shardopt_squared_norms", [&] {
      C10_CUDA_CHECK(cuda::squared_norms(partials.mutable_data_ptr<double>(),
                                         x.const_data_ptr<scalar_t>(), x.size(0),
                                         x.numel() / x.size(0), c10::cuda::getCurrentCUDAStream()));
    });
  }

  void difference_and_sum(const at::Tensor& a, const at::Tensor& b,
                          const at::Tensor& scale) const override {
    if (a.numel() == 0) return;
    AT_DISPATCH_FLOATING_TYPES(a.scalar_type(), "shardopt_difference_and_sum", [&] {
      C10_CUDA_CHECK(
          cuda::difference_and_sum(a.mutable_data_ptr<scalar_t>(), b.mutable_data_ptr<scalar_t>(),
                                   scale.const_data_ptr<scalar_t>(), a.numel(),
                                   a.numel() / scale.numel(), c10::cuda::getCurrentCUDAStream()));
    });
  }

  void for_each_group(int64_t count, int64_t /*elements*/,
                      c10::function_ref<void(Range)> run) const override {
    run({0, count});
  }

  void for_each_small(int64_t count, c10::function_ref<void(int64_t)> run) const override {
    for (int64_t index = 0; index < count; ++index) run(index);
  }

  void run_jobs(std::span<const AnyJob> jobs) const override {
    C10_CUDA_CHECK(cuda::run_jobs(jobs, c10::cuda::getCurrentCUDAStream()));
  }
};

const CudaBackend kBackend;
const bool kRegistered = register_backend(c10::DeviceType::CUDA, kBackend);

}  // namespace
}  // namespace shardopt::kernels::cuda
